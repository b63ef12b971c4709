// What to tell someone in a chat when a request fails. The server's own words are meant for an API's user.

import { APIError } from "./client.js";

export const CONTEXT_FULL = "This chat has filled the model's context. Start a new chat.";
export const NO_IMAGES = "This model doesn't take images. Choose one that does, remove them, or start a new chat.";

/** `alone` is whether the request had only one question, which a new chat wouldn't shorten. */
export function explain(error, { alone, hasKey }) {
  if (!(error instanceof APIError)) return "The server can't be reached. Check that it is running.";
  if (error.status === 401) return hasKey ? "The server refused that key. Enter another." : "This server needs an API key.";
  if (error.status === 413) return "This chat is too large to send. Remove some images, or start a new chat.";
  if (error.code === "queue_full") return "The server is busy. Try again in a moment.";
  if (error.code !== "context_length_exceeded") return error.message;
  if (error.param === "max_tokens") return "There is no room for so long a reply. Lower Max tokens in Settings, or start a new chat.";
  return alone ? "This message is too long for the model, even in a new chat. Shorten it." : CONTEXT_FULL;
}

/** Whether the server's return, or a change in its models or key, puts an end to this error. */
export function isAboutServer(error) {
  return !(error instanceof APIError) || error.status === 401 || error.code === "no_model";
}
