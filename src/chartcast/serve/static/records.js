// The input form, which builds a request from files and pasted text. The server parses the tables.

import { getElement, html } from "./elements.js";

function encodeBase64(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.slice(reader.result.indexOf(",") + 1));
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

const extractWords = (text) => new Set(text.toLowerCase().match(/[\p{L}\p{N}]+/gu));

const withPreventDefault = (handler) => (event) => {
  event.preventDefault();
  handler(event);
};

// The controls of one table. `schema` is the table's entry in the model card.
class TableInput {
  constructor(name, schema) {
    Object.assign(this, { name, schema, file: null });
    const placeholder = schema.columns.join(",");
    const discardFile = () => (this.file = null);
    this.textarea = html("textarea", { rows: 2, wrap: "off", placeholder, "aria-label": name, input: discardFile });
    this.noRowsCheckbox = html("input", { type: "checkbox", "aria-label": `no ${name}` });
    const heading = html("div", {}, html("b", {}, name), html("label", {}, this.noRowsCheckbox, "no rows"));
    this.element = html("div", { class: "table" }, heading, this.textarea);
  }

  get hasText() {
    return this.textarea.value.trim() !== "";
  }

  // An empty textarea may be an oversight, so a required table is empty only if the user confirms it.
  get isComplete() {
    return this.hasText || this.noRowsCheckbox.checked || !this.schema.required;
  }

  // An unedited file is sent as its original bytes, because the browser would guess its encoding.
  get content() {
    return this.file ?? new Blob([this.textarea.value]);
  }

  setContent(file, text) {
    this.file = file;
    this.textarea.value = text;
    this.noRowsCheckbox.checked = false;
  }
}

// `onChange` is called after each edit, `onSubmit` when the records should be scored, and `onError` with an Error.
export class RecordsForm {
  constructor(modelCard, { onChange, onError, onSubmit }) {
    const isFhir = modelCard.takes_fhir;
    this.tables = isFhir ? [] : Object.entries(modelCard.tables).map((entry) => new TableInput(...entry));
    getElement("tables").replaceChildren(...this.tables.map((table) => table.element));
    getElement("json").placeholder = isFhir ? "A FHIR R4 Bundle" : '{"tables": {"labs": [{...}, ...], ...}}';
    getElement("json-box").open = isFhir;

    const loadFiles = async (files) => {
      onChange();
      try {
        for (const file of files) await this.loadFile(file);
        if (this.jsonText || this.tables.every((table) => table.isComplete)) onSubmit();
      } catch (error) {
        onError(error);
      }
    };
    const form = getElement("records");
    form.addEventListener("input", onChange);
    form.addEventListener("reset", onChange);
    form.addEventListener("submit", withPreventDefault(onSubmit));
    document.addEventListener("dragover", (event) => event.preventDefault());
    document.addEventListener("drop", withPreventDefault((event) => loadFiles([...event.dataTransfer.files])));
    getElement("files").addEventListener("change", ({ target }) => {
      loadFiles([...target.files]);
      target.value = ""; // so that selecting the same file again fires a change event
    });
  }

  get jsonText() {
    return getElement("json").value.trim();
  }

  async loadFile(file) {
    const text = await file.text();
    const isJson = file.name.toLowerCase().endsWith(".json");
    getElement("json").value = isJson ? text : "";
    getElement("json-box").open ||= isJson;
    if (isJson) for (const table of this.tables) table.setContent(null, "");
    else this.findTable(file, text).setContent(file, text);
  }

  // Returns the only table that matches the file name, or else the only one that matches the header row.
  findTable(file, text) {
    const matchTables = (line, getRequiredText) => {
      const words = extractWords(line);
      return this.tables.filter((table) => [...extractWords(getRequiredText(table))].every((word) => words.has(word)));
    };
    const nameMatches = matchTables(file.name, (table) => table.name);
    const headerMatches = matchTables(text.split("\n", 1)[0], (table) => table.schema.columns.join(" "));
    const uniqueMatch = [nameMatches, headerMatches].find((matches) => matches.length === 1);
    if (uniqueMatch) return uniqueMatch[0];
    if (!this.tables.length) throw new Error(`${file.name} is not a .json file. This model reads a FHIR Bundle.`);
    const tableNames = this.tables.map((table) => table.name).join(", ");
    throw new Error(`${file.name} does not match exactly one table. Rename it to one of: ${tableNames}.`);
  }

  async buildRequest() {
    const times = ["at", "as_of"].map((id) => [id, getElement(id).value.trim()]).filter(([, time]) => time);
    return { ...(this.jsonText ? this.parseJson() : await this.encodeTables()), ...Object.fromEntries(times) };
  }

  parseJson() {
    if (this.tables.some((table) => table.hasText)) throw new Error("Enter either the tables or JSON, not both.");
    // A long id would lose digits as a JavaScript number, so numbers keep their source text.
    const preserveNumber = (_, value, context) =>
      typeof value === "number" && JSON.rawJSON ? JSON.rawJSON(context.source) : value;
    const body = JSON.parse(this.jsonText, preserveNumber);
    if (body?.resourceType) return { bundle: body };
    const { explain, reasons, ...records } = body ?? {}; // /chart rejects these two fields of /predict
    return records;
  }

  async encodeTables() {
    const request = { tables: {}, files: {} };
    for (const table of this.tables) {
      const isMarkedEmpty = table.noRowsCheckbox.checked;
      if (!table.isComplete) throw new Error(`Table '${table.name}' is required. Enter its rows, or check "no rows".`);
      if (table.hasText && isMarkedEmpty) throw new Error(`Table '${table.name}' has rows, but "no rows" is checked.`);
      if (table.hasText) request.files[table.name] = await encodeBase64(table.content);
      else if (isMarkedEmpty) request.tables[table.name] = [];
    }
    return request;
  }
}
