import { h, svg } from "./dom.js";
import { count, precise } from "./format.js";

const [HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [220, 46, 14, 10, 24];
const [MOST_POINTS, MOST_DOTS] = [300, 40];

/** Round numbers that span `low` to `high`. */
function ticks(low, high, least = 0) {
  const rough = (high - low || 1) / 5;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(least, power * [1, 2, 5, 10].find((each) => each * power >= rough * 0.999));
  const first = Math.floor(low / gap);
  return Array.from({ length: Math.max(Math.ceil(high / gap) - first, 1) + 1 }, (_, at) => (first + at) * gap);
}

const scale = (marks, from, to) => (value) => from + ((value - marks[0]) / (marks.at(-1) - marks[0])) * (to - from);
export const extent = (values, start = [Infinity, -Infinity]) =>
  values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], start);

export const colour = (hue) => ({ "--hue": (260 + 137.5 * hue) % 360 });

/** The points that have a value, as means over `size` steps. */
function pooled(points, size) {
  const known = points.filter(([, value]) => Number.isFinite(value));
  const windows = Map.groupBy(known, ([step]) => step - (step % size));
  const mean = (some) => some.reduce((sum, [, value]) => sum + value, 0) / some.length;
  return new Map([...windows].map(([step, some]) => [step, mean(some)]));
}

/**
 * `lines` are {name, hue, points: [[step, value]]}, and `marks` are {step, text}. The axis covers the steps in `span`
 * too, so that charts line up. `href` gives the address that a step leads to.
 */
export function stepChart(title, lines, { marks = [], span = [], format = precise, href, noun = "Step", wide } = {}) {
  const width = wide ? 1280 : 640;
  const [first, last] = extent([...span, ...lines.flatMap((line) => line.points.map(([step]) => step))]);
  const size = Math.ceil(Math.max(...lines.map((line) => line.points.length), 1) / MOST_POINTS);
  const values = lines.map((line) => pooled(line.points, size));
  const steps = [...new Set(values.flatMap((each) => [...each.keys()]))];
  const ys = ticks(...extent(values.flatMap((each) => [...each.values()]).concat(0)));
  const xs = [first - (first % size), Math.max(last, first + 1)];
  const [x, y] = [scale(xs, LEFT + 6, width - RIGHT), scale(ys, HEIGHT - BOTTOM, TOP)];
  const within = (step) => step >= xs[0] && step <= xs[1];
  const upright = (step) => ({ x1: x(step), x2: x(step), y1: TOP, y2: HEIGHT - BOTTOM });

  const curve = ({ hue }, at) =>
    svg(
      "g.series",
      { style: colour(hue) },
      svg("polyline", { points: [...values[at]].map(([step, value]) => `${x(step)},${y(value)}`).join(" ") }),
      (steps.length <= MOST_DOTS || values[at].size === 1) &&
        [...values[at]].map(([step, value]) => svg("circle", { cx: x(step), cy: y(value), r: 2.5 })),
    );
  const reach = Math.min((width - LEFT - RIGHT) / ((xs[1] - xs[0]) / size), 24);
  const column = (step) => {
    const said = values.flatMap((each, at) => (each.has(step) ? `${lines[at].name}: ${format(each.get(step))}` : []));
    const changed = marks.filter((mark) => mark.step - (mark.step % size) === step).map((mark) => mark.text);
    const heading = size > 1 ? `${noun}s ${step} to ${step + size - 1}` : `${noun} ${step}`;
    const box = { x: x(step) - reach / 2, width: reach, y: TOP, height: HEIGHT - BOTTOM - TOP };
    const tip = svg("title", [heading, ...said, ...changed].join("\n"));
    return svg("a", { href: href?.(step), tabindex: -1 }, tip, svg("rect", box));
  };
  return svg(
    "svg.chart",
    { viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": `${title} by ${noun.toLowerCase()}` },
    ys.map((mark) => [
      svg("line", { x1: LEFT, x2: width - RIGHT, y1: y(mark), y2: y(mark) }),
      svg("text", { x: LEFT - 8, y: y(mark) + 4, "text-anchor": "end" }, format(mark)),
    ]),
    ticks(...xs, 1)
      .filter(within)
      .map((mark) => svg("text", { x: x(mark), y: HEIGHT - 6, "text-anchor": "middle" }, count(mark))),
    marks.filter((mark) => within(mark.step)).map((mark) => svg("line.change", upright(mark.step))),
    lines.map(curve),
    steps.map(column),
  );
}

/** A mean and its interval, on a track from `low` to `high`. */
export function whisker(mean, interval, [low, high]) {
  if (mean == null) return null;
  const [at, from, to] = [mean, ...(interval ?? [mean, mean])].map((value) => (value - low) / (high - low));
  return h("span.whisker", { style: { "--at": at, "--from": from, "--to": to } });
}
