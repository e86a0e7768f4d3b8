// The server's routes. Their paths are relative, so that the page works behind a proxy's prefix.

const POLL_TIMEOUT_MS = 10_000;

let authorization = {};

/** A refusal by the server. Any other error means that it could not be reached. */
export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export function useKey(key) {
  // A header holds bytes, one to a character.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));
  authorization = { Authorization: `Bearer ${bytes}` };
}

export const hasKey = () => "Authorization" in authorization;

async function request(path, body, signal = AbortSignal.timeout(POLL_TIMEOUT_MS)) {
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { ...authorization, "Content-Type": "application/json" },
    body: JSON.stringify(body),
    cache: "no-store",
    signal,
  });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null); // A proxy's may be HTML.
  const message = refusal?.error?.message ?? `the server answered with status ${response.status}`;
  throw new ApiError(response.status, message);
}

/** The name of the model, or undefined if none is loaded. */
export async function modelName() {
  const models = await (await request("v1/models")).json();
  return models.data[0]?.id;
}

/** Why the model cannot chat, or "" if it can. */
export async function chatObstacle() {
  try {
    await request("tokenize", { messages: [{ role: "user", content: "Hello" }] });
    return "";
  } catch (error) {
    if (error.status !== 400) throw error;
    return error.message;
  }
}

/** vLLM's metrics by name, without the prefix, each summed over its labels. */
export async function metrics() {
  const text = await (await request("metrics")).text();
  const values = {};
  for (const [, name, value] of text.matchAll(/^vllm:(\w+)(?:\{[^\n]*\})? (\S+)$/gm)) {
    values[name] = (values[name] ?? 0) + Number(value);
  }
  return values;
}

/** Yields the chunks of a chat completion. */
export async function* chat(body, signal) {
  const streamed = { ...body, stream: true, stream_options: { include_usage: true } };
  const response = await request("v1/chat/completions", streamed, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(response.status, chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("the stream ended early");
}
