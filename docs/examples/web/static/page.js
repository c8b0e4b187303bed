// Whatever a model or a user wrote goes into textContent, never into innerHTML.

const $ = (selector) => document.querySelector(selector);
const turns = new Map();
let run, source;
let latestListing = 0;

async function api(method, path, body) {
  const headers = { "content-type": "application/json" };
  const response = await fetch(path, { method, headers, body: JSON.stringify(body) });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

function paragraph(text = "", className = "") {
  const made = Object.assign(document.createElement("p"), { textContent: text, className });
  return $("#log").appendChild(made);
}

// The address holds the run's id, which is all that a reloaded page needs.
function follow() {
  source?.close();
  clear();
  run = encodeURIComponent(location.hash.slice(1));
  if (!run) return finish("");
  source = new EventSource(`/runs/${run}/events`);
  source.onmessage = (message) => show(JSON.parse(message.data));
  source.onopen = () => {
    clear(); // Each connection gives the run from its first step.
    $("#status").textContent = "Running";
    $("#cancel").hidden = false;
    listApprovals();
  };
  source.onerror = () => {
    if (source.readyState === EventSource.CLOSED) finish("This run cannot be shown.");
    else $("#status").textContent = "Reconnecting";
  };
}

function clear() {
  turns.clear();
  for (const part of ["#log", "#approvals", "#problem"]) $(part).replaceChildren();
}

function finish(status) {
  source?.close();
  latestListing++;
  $("#approvals").replaceChildren();
  $("#status").textContent = status;
  $("#cancel").hidden = true;
}

function show(event) {
  if (event.kind === "progress") {
    showProgress(event);
  } else if (event.kind === "tool_result") {
    paragraph(`${event.name}: ${event.outcome}`, "step");
    listApprovals();
  } else if (event.kind === "run_completed") {
    // Progress is best effort, so the output has the last word.
    const last = $("#log > p:last-child:not(.step)") ?? paragraph();
    last.textContent = event.output;
    finish("Done");
  } else if (event.kind === "run_failed") {
    finish(event.report.message);
  }
}

function showProgress({ event, frame_id, turn, depth, held }) {
  const key = `${frame_id}/${turn}`;
  if (event.type === "PermissionRequest") {
    listApprovals();
  } else if (event.type === "TextChunk" && depth === 0 && !held) {
    if (!turns.has(key)) turns.set(key, paragraph());
    turns.get(key).textContent += event.text;
  } else if (event.type === "TurnEnd" && event.stop_reason === "discarded") {
    turns.get(key)?.remove();
    turns.delete(key);
  }
}

// A request in the stream may have been settled since, so ask which still wait.
async function listApprovals() {
  const listing = ++latestListing;
  const pending = await (await api("GET", `/runs/${run}/approvals`)).json();
  if (listing === latestListing) $("#approvals").replaceChildren(...pending.map(card));
}

function card({ id, agent, request }) {
  const made = $("template").content.cloneNode(true);
  made.querySelector("strong").textContent = `${agent} wants to call ${request.tool}`;
  made.querySelector("pre").textContent = JSON.stringify(request.detail.args, null, 2);
  for (const button of made.querySelectorAll("button")) {
    const allow = button.value === "allow";
    button.onclick = async () => {
      await api("PUT", `/approvals/${id}`, { allow });
      button.closest("section").remove();
    };
  }
  return made;
}

$("form").onsubmit = async (event) => {
  event.preventDefault();
  const id = crypto.randomUUID();
  await api("PUT", `/runs/${id}`, { prompt: $("input").value });
  location.hash = id;
};
$("#cancel").onclick = () => api("POST", `/runs/${run}/cancel`);
window.onunhandledrejection = ({ reason }) => ($("#problem").textContent = reason.message);
window.onhashchange = follow;
follow();
