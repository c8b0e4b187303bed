// Drives AG-UI's own client. Each line of input is a run, and each line of output is what came of it.
import { createInterface } from "node:readline";
import { HttpAgent } from "@ag-ui/client";

const agents = new Map();
let warnings = [];
console.warn = console.error = (...words) => warnings.push(words.join(" "));

for await (const line of createInterface({ input: process.stdin })) {
  const { chat, url, token, threadId, say, leaveAfter, options } = JSON.parse(line);
  if (!agents.has(chat)) {
    const headers = { Authorization: `Bearer ${token}` };
    agents.set(chat, new HttpAgent({ url, threadId, headers }));
  }
  const agent = agents.get(chat);
  agent.url = url;
  if (say) agent.addMessage({ id: crypto.randomUUID(), role: "user", content: say });
  const events = [];
  const onEvent = ({ event }) => {
    events.push(event);
    if (event.type === leaveAfter) agent.abortRun();
  };
  warnings = [];
  const outcome = await agent.runAgent(options, { onEvent }).catch((error) => ({
    thrown: String(error),
  }));
  console.log(JSON.stringify({ ...outcome, events, warnings, messages: agent.messages }));
}
