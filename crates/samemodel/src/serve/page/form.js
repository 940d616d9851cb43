// Turns a form into a job. The form's id is the command, and its fields are named as in the API.
// The browser would restore fields out of sight, so the page restores them itself: from its history entry or from a job.

import { call } from "/api.js";

const SUMMARY = "Tolerances and exceptions";

const fieldsOf = (parent) => [...parent.querySelectorAll("[name]")];

function valueOf(field) {
  if (field.type === "checkbox") return field.checked;
  if (field.type === "number") return field.value === "" ? undefined : field.valueAsNumber;
  if (field.type === "textarea") return field.value.split("\n").map((line) => line.trim()).filter(Boolean);
  return field.value;
}

/** Counts the options that are set in their folded heading, and returns whether there are any. */
function countOptions(form) {
  const count = fieldsOf(form.querySelector("details")).filter((field) => [valueOf(field)].flat().some(Boolean)).length;
  form.querySelector("summary").textContent = count > 0 ? `${SUMMARY}: ${count} in force` : SUMMARY;
  return count > 0;
}

function fillIn(request) {
  const form = document.forms[request.command];
  for (const field of fieldsOf(form)) {
    if (field.type === "checkbox") field.checked = Boolean(request[field.name]);
    else field.value = [request[field.name] ?? ""].flat().join("\n");
  }
  form.querySelector("details").open = countOptions(form);
  return form;
}

for (const form of document.forms) {
  const [button, alert] = [form.querySelector("button"), form.querySelector("[role=alert]")];
  button.before(document.querySelector("#options").content.cloneNode(true));
  form.oninput = () => countOptions(form);

  // The button stays off while the job's page loads, so that a double click makes one job.
  addEventListener("pageshow", () => (button.disabled = false));
  form.onsubmit = async (event) => {
    event.preventDefault();
    const request = { command: form.id, ...Object.fromEntries(fieldsOf(form).map((field) => [field.name, valueOf(field)])) };
    button.disabled = true;
    alert.textContent = "";
    history.replaceState(request, "");
    try {
      location.assign(`/jobs/${(await call("POST", "/api/jobs", request)).id}`);
    } catch (error) {
      alert.textContent = error.message;
      button.disabled = false;
    }
  };
}

const edited = new URLSearchParams(location.search).get("edit");
if (history.state) fillIn(history.state);
else if (edited) {
  call("GET", `/api/jobs/${encodeURIComponent(edited)}`).then(
    (job) => fillIn(job.request).querySelector("input").focus(),
    (error) => (document.querySelector("[role=alert]").textContent = error.message),
  );
}
