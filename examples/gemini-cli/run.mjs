// Runs Gemini CLI under the `command` harness. It reads its task from stdin. See docs/harnesses.md.
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname } from "node:path";

const farm = (name) => process.env[`ROLLOUT_FARM_${name}`];
const home = dirname(farm("PROMPT_FILE"));
// It takes every model's window to be this, and compacts at a share of it.
const ASSUMED_WINDOW = 1048576;

const settings = {
  ...JSON.parse(readFileSync(farm("MCP_FILE"), "utf8")),
  general: { enableAutoUpdate: false, enableAutoUpdateNotification: false },
  privacy: { usageStatisticsEnabled: false },
  telemetry: { enabled: false },
  model: {
    compressionThreshold: (0.8 * (farm("CONTEXT_WINDOW") ?? ASSUMED_WINDOW)) / ASSUMED_WINDOW,
    disableLoopDetection: true,
  },
  tools: { exclude: ["google_web_search", "web_fetch"] }, // Google's servers run these two.
  security: { auth: { selectedType: "gemini-api-key" } },
};
mkdirSync(`${home}/.gemini`);
writeFileSync(`${home}/.gemini/settings.json`, JSON.stringify(settings));
writeFileSync(`${home}/.gemini/GEMINI.md`, readFileSync(farm("SYSTEM_PROMPT_FILE")));

Object.assign(process.env, {
  GEMINI_API_KEY: farm("KEY"),
  GOOGLE_GEMINI_BASE_URL: farm("URL"),
  GEMINI_CLI_HOME: home,
  GEMINI_CLI_NO_RELAUNCH: "true",
  GEMINI_CLI_TRUST_WORKSPACE: "true",
});
process.argv.push(`--model=${farm("MODEL")}`, "--yolo", "--output-format=stream-json");
await import("./node_modules/@google/gemini-cli/bundle/gemini.js");
