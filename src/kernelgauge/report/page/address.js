// Keeps the view in the address, so that it survives a reload, can be shared, and follows Back.

const chosenText = (select) => select.selectedOptions[0]?.text ?? "";

// A list's choice goes by its text, which stays right when the page is written again.
function remember(isNewEntry) {
  const view = new URLSearchParams();
  for (const id of ["board", "definition", "solution", "axis"]) view.set(id, chosenText(byId(id)));
  for (const id of ["kind", "curve", "filter", "rejection-filter"]) if (byId(id).value) view.set(id, byId(id).value);
  if (byId("only-right").checked) view.set("only-right", "");
  for (const table of document.querySelectorAll("[data-order]")) if (table.dataset.order) view.set(table.id, table.dataset.order);
  if (`#${view}` !== location.hash) history[isNewEntry ? "pushState" : "replaceState"](null, "", `#${view}`);
}

const remembered = (id) => new URLSearchParams(location.hash.slice(1)).get(id);

// Sets a control as the address has it. What it lacks, or what this page lacks, gets `otherwise`.
function recall(id, otherwise = "") {
  const [control, wanted] = [byId(id), remembered(id)];
  if (control.type === "checkbox") control.checked = wanted !== null;
  else if (control.options) control.value = [...control.options].find(({ text, value }) => wanted === (isNaN(value) ? value : text))?.value ?? otherwise;
  else control.value = wanted ?? otherwise;
}
