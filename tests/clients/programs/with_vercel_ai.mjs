import { createOpenAI } from "@ai-sdk/openai";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const jobs = JSON.parse(process.argv.at(-1));
const output = Output.object({ schema: z.object({ fruit: z.string(), number: z.number().int() }) });
const stock = tool({
  description: "Says how many of a fruit are in stock.",
  inputSchema: z.object({ fruit: z.string() }),
  execute: async ({ fruit }) => `${fruit}: 4711`,
});
const loop = { tools: { stock }, stopWhen: stepCountIs(5) };
const asking = ({ model, base_url, api_key }) => ({
  model: createOpenAI({ baseURL: base_url, apiKey: api_key })(model),
  prompt: "How many plums are there?",
});

const results = {
  tools: await streamText({ ...asking(jobs.tools), ...loop }).text,
  schema: (await generateText({ ...asking(jobs.schema), output })).output,
  both: (await generateText({ ...asking(jobs.both), ...loop, output })).output,
};
console.log(JSON.stringify(results));
