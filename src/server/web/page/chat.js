// The conversation and its composer. All text enters the page as text nodes, never as markup.

import * as api from "./api.js";
import { count, duration } from "./units.js";

const FOLLOW_WITHIN_PX = 48;

const scroller = document.querySelector("#scroller");
const turns = document.querySelector("#turns");
const composer = document.querySelector("#composer");
const message = document.querySelector("#message");
const settings = document.querySelector("#settings");
const sendButton = document.querySelector("#send");
const stopButton = document.querySelector("#stop");
const errorLine = document.querySelector("#error");

let model; // Undefined while there is none to chat with.
let running; // The AbortController of the reply that is arriving, if one is.
let measured = false; // In this frame. Measuring lays the page out, too slow for every token.

export function useModel(name) {
  model = name;
  sendButton.disabled = model === undefined;
}

function setRunning(controller) {
  running = controller;
  if ([sendButton, stopButton].includes(document.activeElement)) message.focus();
  sendButton.hidden = Boolean(running);
  stopButton.hidden = !running;
  turns.ariaBusy = String(Boolean(running));
}

/** Keeps the end in view through `change`, unless the reader has scrolled up. */
function following(change) {
  if (!measured) {
    measured = true;
    const below = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
    requestAnimationFrame(() => {
      measured = false;
      if (below < FOLLOW_WITHIN_PX) scroller.scrollTop = scroller.scrollHeight;
    });
  }
  change();
}

/** The turns on the page are the only record of the conversation. */
function requestBody(question) {
  const system = document.querySelector("#system").value;
  const earlier = [...turns.querySelectorAll(".question, .answer")].map((element) => ({
    role: element.matches(".question") ? "user" : "assistant",
    content: element.textContent,
  }));
  const messages = [...earlier, { role: "user", content: question }];
  if (system.trim()) messages.unshift({ role: "system", content: system });
  const body = { model, messages };
  for (const input of settings.querySelectorAll("input")) {
    if (input.value) body[input.name] = input.valueAsNumber;
  }
  return body;
}

function addTurn(question) {
  const turn = document.querySelector("#turn").content.firstElementChild.cloneNode(true);
  turn.querySelector(".question").textContent = question;
  turns.append(turn);
  scroller.scrollTop = scroller.scrollHeight;
  return turn;
}

function addDelta(turn, { content, reasoning }) {
  if (reasoning) {
    turn.querySelector("details").hidden = false;
    turn.querySelector(".reasoning").append(reasoning);
  }
  if (content) turn.querySelector(".answer").append(content);
}

/** Streams the reply into `turn`, and returns the facts to show under it. */
async function receive(turn, body, signal) {
  const start = performance.now();
  const facts = [];
  let firstSeconds;
  for await (const { choices: [choice], usage } of api.chat(body, signal)) {
    const seconds = (performance.now() - start) / 1000;
    if (choice?.delta.content || choice?.delta.reasoning) {
      firstSeconds ??= seconds;
      following(() => addDelta(turn, choice.delta));
    }
    if (choice?.finish_reason === "length") facts.push("Reached the token limit");
    if (usage) {
      const tokens = usage.completion_tokens;
      facts.push(`${tokens} ${tokens === 1 ? "token" : "tokens"} in ${duration(seconds)}`);
      facts.push(`${count(tokens / seconds)} a second`);
      if (firstSeconds) facts.push(`first after ${duration(firstSeconds)}`);
    }
  }
  return facts;
}

/** A question that got no reply goes back into the composer, to be sent again. */
function showFailure(turn, error) {
  const cause = error instanceof api.ApiError
    ? error.message
    : "the connection to the server broke";
  errorLine.textContent = `The request failed: ${cause}`;
  if (turn.querySelector(".answer").textContent || turn.querySelector(".reasoning").textContent) {
    return;
  }
  const question = turn.querySelector(".question").textContent;
  message.value = message.value ? `${question}\n${message.value}` : question;
  turn.remove();
}

async function send(question) {
  const body = requestBody(question);
  message.value = "";
  errorLine.textContent = "";
  const turn = addTurn(question);
  setRunning(new AbortController());
  const facts = await receive(turn, body, running.signal).catch((error) => {
    if (running.signal.aborted) return ["Stopped"];
    following(() => showFailure(turn, error));
    return ["Cut short by an error"];
  });
  following(() => (turn.querySelector("footer").textContent = facts.join(" · ")));
  setRunning(undefined);
}

export function clear() {
  running?.abort();
  turns.replaceChildren();
  errorLine.textContent = "";
  message.focus();
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  if (model !== undefined && !running && message.value.trim()) send(message.value);
});

// The browser can point at a bad setting only if it is in view.
composer.addEventListener("invalid", () => (settings.open = true), { capture: true });

message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  composer.requestSubmit();
});

stopButton.addEventListener("click", () => running?.abort());

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
});
