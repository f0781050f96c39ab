// The command table defines the keyboard shortcuts, the buttons' handlers and tooltips, and the help dialog.
import { createHtml, getElement } from "./dom.js";

const KEY_NAMES = {
  " ": "Space",
  ArrowLeft: "←",
  ArrowRight: "→",
  ArrowUp: "↑",
  ArrowDown: "↓",
  Escape: "Esc",
};

function formatKeyName({ key, shiftKey, ctrlKey, metaKey }) {
  const isLetter = /^[a-z]$/i.test(key);
  const showsShift = shiftKey && (isLetter || key.length > 1);
  return `${ctrlKey || metaKey ? "Ctrl+" : ""}${showsShift ? "Shift+" : ""}${KEY_NAMES[key] ?? (isLetter ? key.toUpperCase() : key)}`;
}

// Each command is { keys, description, run, repeats }. `runCommand` receives the command and the index in
// `keys` of the pressed key.
export function bindCommands(commands, runCommand) {
  const commandList = Object.values(commands);
  getElement("keys").append(
    ...commandList.map(({ keys, description }) =>
      createHtml(
        "p",
        { class: "space-between" },
        description,
        createHtml("span", {}, ...keys.map((key) => createHtml("kbd", {}, key))),
      ),
    ),
  );
  for (const button of document.querySelectorAll("[data-command]")) {
    const command = commands[button.dataset.command];
    button.onclick = () => runCommand(command, 0);
    button.title = `${command.description}: ${command.keys[0]}`;
    if (command.keys[0].length === 1) button.dataset.key = command.keys[0];
  }
  // Blur a control after a mouse interaction, so that keyboard shortcuts reach the player again.
  addEventListener("click", ({ target, detail }) => detail && target.closest("button, [type=range]")?.blur());
  addEventListener("change", ({ target }) => target.matches("select") && target.blur());
  addEventListener("keydown", (event) => {
    const [{ target }, name] = [event, formatKeyName(event)];
    if (target === getElement("search") && ["Esc", "Enter"].includes(name)) return target.blur();
    const isHandledNatively =
      target.matches("input, select") || (target.matches("button") && ["Space", "Enter"].includes(name));
    const command = commandList.find(({ keys }) => keys.includes(name));
    if (
      !command ||
      isHandledNatively ||
      event.altKey ||
      (getElement("help").open && command !== commands.help)
    )
      return;
    event.preventDefault();
    if (command.repeats || !event.repeat) runCommand(command, command.keys.indexOf(name));
  });
}
