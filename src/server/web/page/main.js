// Watches the server, and tells the chat and the charts what it finds.

import * as api from "./api.js";
import * as charts from "./charts.js";
import * as chat from "./chat.js";

const POLL_MS = 1000;

const status = document.querySelector("#status");
const notice = document.querySelector("#notice");
const keyForm = document.querySelector("#key-form");
const metricsButton = document.querySelector("#show-metrics");

let checked = {}; // {model, obstacle}: the last model that was asked whether it can chat.

/** Returns {model, problem, remedy, wantsKey}. With no `problem`, the model can chat. */
async function serverState() {
  const hadKey = api.hasKey();
  try {
    const model = await api.modelName();
    if (model === undefined) {
      checked = {};
      const remedy = "Start the server as “warploom serve MODEL”, or have a client load a model.";
      return { problem: "No model is loaded", remedy };
    }
    if (model !== checked.model) checked = { model, obstacle: await api.chatObstacle() };
    if (!checked.obstacle) return { model };
    return {
      model,
      problem: "This model cannot chat",
      remedy: `The server says: ${checked.obstacle}`,
    };
  } catch (error) {
    checked = {};
    if (error.status === 401) {
      const problem = hadKey ? "That API key is wrong" : "An API key is needed";
      return { problem, remedy: "Enter the key that the server was started with.", wantsKey: true };
    }
    if (error instanceof api.ApiError) {
      return { problem: "The server is not ready", remedy: `It says: ${error.message}` };
    }
    return { problem: "The server cannot be reached", remedy: "This page keeps trying." };
  }
}

/** Screen readers repeat a live region whenever it is written, even with the same text. */
function setText(element, text = "") {
  if (element.textContent !== text) element.textContent = text;
}

async function showState() {
  const { model, problem, remedy, wantsKey = false } = await serverState();
  const focusMoves = wantsKey ? keyForm.hidden : keyForm.contains(document.activeElement);
  setText(status, model ?? problem);
  status.className = problem ? "troubled" : "ready";
  notice.hidden = !problem;
  setText(notice.querySelector("h2"), problem);
  setText(notice.querySelector("p"), remedy);
  keyForm.hidden = !wantsKey;
  chat.useModel(problem ? undefined : model);
  if (focusMoves) document.querySelector(wantsKey ? "#key" : "#message").focus();
}

async function showMetrics() {
  const errorLine = document.querySelector("#metrics-error");
  try {
    charts.addSample(await api.metrics());
    setText(errorLine);
  } catch (error) {
    const cause = error instanceof api.ApiError ? error.message : "the server cannot be reached";
    setText(errorLine, `Paused: ${cause}`);
  }
}

async function poll(task) {
  if (!document.hidden) await task();
  setTimeout(poll, POLL_MS, task);
}

/** A narrow window shows either the chat or the charts. */
function showCharts(shown) {
  metricsButton.ariaPressed = String(shown);
  document.body.classList.toggle("charts-shown", shown);
}

metricsButton.addEventListener("click", () => showCharts(metricsButton.ariaPressed === "false"));

document.querySelector("#new-chat").addEventListener("click", () => {
  showCharts(false);
  chat.clear();
});

keyForm.addEventListener("submit", (event) => {
  event.preventDefault();
  api.useKey(document.querySelector("#key").value.trim());
  keyForm.reset();
});

poll(showState);
poll(showMetrics);
