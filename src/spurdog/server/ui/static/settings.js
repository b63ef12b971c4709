// The Settings panel: the model, the system prompt and the sampling options.

import { APIError } from "./client.js";
import { load, save } from "./storage.js";

const $ = (id) => document.getElementById(id);

export class Settings {
  #form = $("settings");
  #fields = [...this.#form.querySelectorAll("input, textarea")];
  #models = [];
  #preferred;
  #onModel;

  constructor(onModel) {
    this.#onModel = onModel;
    // A new tab starts with the latest settings of any tab, and then keeps its own.
    const saved = load("settings") ?? load("settings", "localStorage") ?? {};
    save("settings", saved);
    this.#preferred = saved.model;
    for (const field of this.#fields) field.value = saved[field.name || field.id] ?? "";
    this.#show(load("panel") ?? matchMedia("(min-width: 64rem)").matches);

    $("model").addEventListener("input", () => {
      this.#preferred = $("model").value;
      onModel();
    });
    this.#form.addEventListener("input", () => this.#save());
    $("toggle").addEventListener("click", () => {
      this.#show(this.#form.hidden);
      save("panel", !this.#form.hidden);
    });
  }

  #show(shown) {
    this.#form.hidden = !shown;
    $("toggle").setAttribute("aria-expanded", shown);
  }

  #save() {
    const values = Object.fromEntries(this.#fields.map((field) => [field.name || field.id, field.value]));
    for (const area of ["sessionStorage", "localStorage"]) save("settings", { ...values, model: this.#preferred }, area);
  }

  /** The chosen model's entry in /v1/models, if there is one. */
  get model() {
    return this.#models.find(({ id }) => id === $("model").value);
  }

  get takesImages() {
    return Boolean(this.model?.input_modalities?.includes("image"));
  }

  /** Keeps the choice if the server still has that model. Throws if there is none to choose. */
  setModels(models) {
    const ids = models.map(({ id }) => id);
    // Replacing the options would close the menu under someone who is choosing.
    if (ids.join("\n") !== this.#models.map(({ id }) => id).join("\n")) {
      const chosen = [this.#preferred, $("model").value].find((id) => ids.includes(id));
      $("model").replaceChildren(...ids.map((id) => new Option(id, id, false, id === chosen)));
    }
    this.#models = models;
    this.#onModel();
    if (!ids.length) throw new APIError("No model on this server can chat. Serve one that generates text.", { code: "no_model" });
  }

  /** Points at the first invalid field, if any. */
  validate() {
    if (!this.#form.checkValidity()) this.#show(true);
    return this.#form.reportValidity();
  }

  requestFor(messages) {
    const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
    const numbers = [...new FormData(this.#form)].filter(([, value]) => value !== "");
    return {
      model: this.model.id,
      messages: [...system, ...messages],
      ...Object.fromEntries(numbers.map(([name, value]) => [name, Number(value)])),
    };
  }
}
