// Calls to the app's server.
import { remembered, request } from "./parts.js";

export const session = remembered("sessionStorage");
// Undo takes back what this tab did, also after a reload, and never another tab's work. A duplicated tab starts with
// a copy of the storage, so only a reload keeps the name.
const isReload = performance.getEntriesByType("navigation")[0]?.type === "reload";
const tab = (isReload && session.get("tab")) || Math.random().toString(36).slice(2);
session.set("tab", tab);

async function call(method, path, body, headers = {}) {
  const options = { method, headers: { "X-Tab": tab, "Content-Type": "application/json", ...headers } };
  return (await request(`api/${path}`, { ...options, body: body && JSON.stringify(body) })).json();
}

export const get = (path, query = []) => call("GET", `${path}?${new URLSearchParams(query)}`);
export const post = (path, body = {}) => call("POST", path, body);
export const remove = (path) => call("DELETE", path);
export const unlock = (key) => call("GET", "state", undefined, { Authorization: `Bearer ${key.trim().replace(/[^!-~]/g, "?")}` });
