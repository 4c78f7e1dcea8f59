// DOM helpers that the views share. Text is always set as text, never parsed as HTML.

export const getById = (id) => document.getElementById(id);

export const cloneTemplate = (id) => getById(id).content.firstElementChild.cloneNode(true);

/** Assign only the properties that differ, so that an image is not decoded again and a selection is not lost. */
export function setProperties(element, properties) {
  for (const [name, value] of Object.entries(properties)) {
    if (element[name] !== value) element[name] = value;
  }
}

/** Show a value of the state in `input`, unless the user has typed text that is not committed yet. */
export function setInputValue(input, value) {
  if (input.dataset.rendered !== String(value) || input !== document.activeElement) input.value = value;
  input.dataset.rendered = value;
}

/** Replace the options of `select` with `options`, a list of [value, label], if they differ. */
export function setOptions(select, options, selectedValue) {
  const key = JSON.stringify(options);
  if (select.dataset.options !== key)
    select.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
  select.dataset.options = key;
  setProperties(select, { value: selectedValue });
}

/** Give `list` one child for each of `items`. Children are reused by `item.id`, so they keep the focus. */
export function renderList(list, items, createChild, updateChild) {
  const ids = new Set(items.map(({ id }) => id));
  for (const child of [...list.children]) if (!ids.has(child.dataset.id)) child.remove();
  const childrenById = new Map([...list.children].map((child) => [child.dataset.id, child]));
  for (const [index, item] of items.entries()) {
    const child = childrenById.get(item.id) ?? createChild(item.id);
    child.dataset.id = item.id;
    if (list.children[index] !== child) list.insertBefore(child, list.children[index] ?? null);
    updateChild(child, item);
  }
}

/** Call `handleFiles` with each selection. The input is cleared, so that the same file can be chosen again. */
export function listenForFiles(input, handleFiles) {
  input.addEventListener("change", () => {
    const files = [...input.files];
    input.value = "";
    if (files.length) handleFiles(files);
  });
}

export function downloadFile(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
}

export const formatQuantity = (count, singular, plural = `${singular}s`) =>
  `${count.toLocaleString()} ${count === 1 ? singular : plural}`;
