// The server's routes. Paths are relative, so that they hold under any prefix.

const MAX_BODY_BYTES = 16 * 2 ** 20;
const TIMEOUT_MS = 5000;

/** An error whose message is meant to be read: the server's, or the page's own. */
export class APIError extends Error {
  constructor(message, { status, code, param } = {}) {
    super(message);
    Object.assign(this, { status, code, param });
  }
}

export class Client {
  key = "";

  async #fetch(path, options = {}) {
    const headers = { ...options.headers, ...(this.key && { Authorization: `Bearer ${this.key}` }) };
    const response = await fetch(path, { ...options, headers, cache: "no-store" });
    if (response.ok) return response;
    const { error } = await response.json().catch(() => ({}));
    throw new APIError(error?.message ?? `The server answered ${response.status}.`, { ...error, status: response.status });
  }

  async chatModels(signal) {
    const { data } = await (await this.#fetch("v1/models", { signal })).json();
    return data.filter((model) => (model.task ?? "generate") === "generate");
  }

  /** A map from each loaded model to its series, by name. */
  async metrics() {
    const text = await (await this.#fetch("metrics", { signal: AbortSignal.timeout(TIMEOUT_MS) })).text();
    const models = new Map();
    for (const [, name, label, value] of text.matchAll(/^spurdog_(\w+)\{model="((?:[^"\\]|\\.)*)"\} (\S+)$/gm)) {
      const model = label.replace(/\\(["\\])/g, "$1");
      models.set(model, { ...models.get(model), [name]: Number(value) });
    }
    return models;
  }

  /** The text's blocks, as `[tag, attributes, children]`, and the line on which each starts. */
  async markdown(text) {
    const options = { method: "POST", body: text, signal: AbortSignal.timeout(TIMEOUT_MS) };
    return (await this.#fetch("static/markdown", options)).json();
  }

  /**
   * A reply's chunks. Aborting `signal` closes the connection, which ends the server's work.
   * There is no timeout, since the server may have to load the model first.
   */
  async *chat(request, signal) {
    const streaming = { stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
    const body = JSON.stringify({ ...request, ...streaming });
    // The server would refuse it mid-upload, which a browser may report as a network failure.
    if (new Blob([body]).size > MAX_BODY_BYTES) throw new APIError("The chat is too large.", { status: 413 });
    const headers = { "Content-Type": "application/json" };
    const response = await this.#fetch("v1/chat/completions", { method: "POST", headers, body, signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    for (let read; !(read = await reader.read()).done; ) {
      const lines = (rest + read.value).split("\n");
      rest = lines.pop();
      for (const line of lines.filter((each) => each.startsWith("data: "))) {
        if (line === "data: [DONE]") return;
        const chunk = JSON.parse(line.slice("data: ".length));
        if (chunk.error) throw new APIError(chunk.error.message, chunk.error);
        yield chunk;
      }
    }
    throw new APIError("The connection closed before the reply ended. Try again.");
  }
}
