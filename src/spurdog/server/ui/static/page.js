// Connects the parts of the page, and runs a reply from the question to its end.

import { APIError, Client } from "./client.js";
import { Composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { watchLoad } from "./load.js";
import { CONTEXT_FULL, NO_IMAGES, explain, isAboutServer } from "./problems.js";
import { followEnd } from "./scroll.js";
import { Settings } from "./settings.js";
import { load, save, saveChat } from "./storage.js";

const $ = (id) => document.getElementById(id);
let replying = null;
let problem = null;

const client = new Client();
const follow = followEnd($("scroller"), $("turns"));
const conversation = new Conversation($("turns"), (text) => client.markdown(text), ask);
const composer = new Composer({ onSend: ask, onStop: stop, onImages: persist, onError: report });
const settings = new Settings(() => {
  $("serving").textContent = settings.model?.id ?? "";
  composer.offerImages(settings.takesImages);
});
const pollLoad = watchLoad(client, {
  chosenModel: () => settings.model?.parent ?? settings.model?.id, // An adapter's load is its base model's.
  paused: () => !$("unlock").hidden,
  onChange: connect,
});

function persist() {
  $("unsaved").textContent = saveChat(conversation.turns.map(({ data }) => data), composer.draft);
}

/** Shows an error, or with null clears it. */
function report(error, alone = false) {
  problem = error;
  $("problem").textContent = error ? explain(error, { alone, hasKey: Boolean(client.key) }) : "";
  if (error?.status === 401) {
    $("unlock").hidden = false;
    $("key").focus();
  }
}

async function loadModels(signal) {
  const models = await client.chatModels(signal);
  $("unlock").hidden = true;
  settings.setModels(models);
}

async function connect() {
  try {
    await loadModels();
    if (problem && isAboutServer(problem)) report(null);
  } catch (error) {
    report(error);
  }
  if ($("unlock").hidden) conversation.refresh();
}

function stop() {
  replying?.abort();
}

/** Streams the last turn's reply. Returns why it was cut short, or "" if it wasn't. */
async function reply(turn, signal) {
  // A server with one model accepts any name, so only its list can show that it was restarted with another.
  await loadModels(signal);
  turn.setModel(settings.model.id);
  if (conversation.hasImages && !settings.takesImages) throw new APIError(NO_IMAGES);
  const request = settings.requestFor(conversation.messages());
  const context = settings.model?.max_model_len;
  let last, usage;
  for await (const chunk of client.chat(request, signal)) {
    turn.add(chunk);
    last = chunk.choices[0] ?? last;
    usage = chunk.usage ?? usage;
  }
  if (last?.finish_reason !== "length") return "";
  if (last.stop_reason === "cancelled") return "Stopped by the server";
  if (turn.tokens >= request.max_tokens) return "Cut at Max tokens";
  if (usage?.total_tokens < context) return "Cut at the server's limit";
  report(new APIError(CONTEXT_FULL));
  return "Cut at the end of the context";
}

/** Asks the draft as a new question, or with `index`, asks in place of that turn and those after it. */
async function ask(question, index) {
  if (replying || !settings.validate()) return;
  const isNew = index === undefined;
  index ??= conversation.turns.length;
  const { signal } = (replying = new AbortController());
  const turn = conversation.newTurn({ ...question, model: settings.model?.id ?? "" });
  const replaced = conversation.replaceFrom(index, [turn]);
  if (isNew) composer.draft = { text: "", images: [] };
  report(null);
  composer.showReplying(true);
  $("announcer").textContent = "Replying.";
  follow();
  persist();

  let why;
  try {
    why = await reply(turn, signal);
  } catch (error) {
    // A reload also lands here, since it breaks the connection.
    why = signal.aborted ? "Stopped" : error instanceof APIError ? "Failed" : "Interrupted";
    if (!signal.aborted) {
      report(error, index === 0);
      if (!turn.started) {
        conversation.replaceFrom(index, replaced);
        if (isNew) composer.giveBack(question);
      }
    }
  }
  turn.end(why);
  $("announcer").textContent = `${turn.data.answer} ${why}`;
  replying = null;
  composer.showReplying(false);
  persist();
}

function restore() {
  const { turns, draft } = load("chat") ?? { turns: [], draft: composer.draft };
  const ended = turns.map((data) => conversation.newTurn({ ...data, ending: data.ending || "Interrupted" }));
  conversation.replaceFrom(0, ended);
  composer.draft = draft;
}

$("unlock").addEventListener("submit", async (event) => {
  event.preventDefault();
  client.key = $("key").value.trim();
  $("key").value = "";
  save("key", client.key);
  await connect();
  if ($("unlock").hidden) composer.focus();
  pollLoad();
});
$("clear").addEventListener("click", () => {
  stop();
  conversation.replaceFrom(0, []);
  report(null);
  composer.focus();
  persist();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) stop();
});
// These save the draft and a reply in progress. A phone may discard a hidden tab without a pagehide.
addEventListener("pagehide", persist);
document.addEventListener("visibilitychange", persist);

client.key = load("key") ?? "";
try {
  restore();
} catch (error) {
  console.warn("The saved chat can't be read, so a new one is started.", error);
}
connect().then(pollLoad);
