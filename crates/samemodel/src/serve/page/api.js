/** Calls the JSON API. A failure has a message to show, and a `status` if the server answered. */
export async function call(method, path, body) {
  const request = { method, headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(path, request).catch(() => {
    throw new Error("The server does not answer. Is samemodel serve still running?");
  });
  if (response.ok) return response.json();
  // A proxy's own refusal is not JSON.
  const { error } = await response.json().catch(() => ({ error: `The server answered ${response.status}.` }));
  throw Object.assign(new Error(error), { status: response.status });
}
