// Return the JSON response to a GET, or to a POST of `body`. On failure, throw an Error with the server's
// message.
export async function requestJson(path, body) {
  const response = await fetch(path, body && { method: "POST", body: JSON.stringify(body) }).catch(() => {
    throw new Error("echotorch does not answer, so this step is not saved. Every earlier one is.");
  });
  if (response.ok) return response.json();
  const { error = `echotorch failed with status ${response.status}: see its terminal` } = await response
    .json()
    .catch(() => ({}));
  throw Object.assign(new Error(error), { conflict: response.status === 409 });
}
