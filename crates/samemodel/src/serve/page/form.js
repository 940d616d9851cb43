// Turns a form into a job. The form's id is the command, and its fields are named as in the API.

import { call } from "/api.js";

function valueOf(field) {
  if (field.type === "checkbox") return field.checked;
  if (field.type === "number") return field.value === "" ? undefined : field.valueAsNumber;
  if (field.type === "textarea") return field.value.split("\n").map((line) => line.trim()).filter(Boolean);
  return field.value;
}

for (const form of document.forms) {
  const [button, alert] = [form.querySelector("button"), form.querySelector("[role=alert]")];
  button.before(document.querySelector("#options").content.cloneNode(true));

  form.onsubmit = async (event) => {
    event.preventDefault();
    const fields = [...form.querySelectorAll("[name]")].map((field) => [field.name, valueOf(field)]);
    button.disabled = true;
    alert.textContent = "";
    try {
      const job = await call("POST", "/api/jobs", { command: form.id, ...Object.fromEntries(fields) });
      location.assign(`/jobs/${job.id}`);
    } catch (error) {
      alert.textContent = error.message;
    } finally {
      button.disabled = false;
    }
  };
}
