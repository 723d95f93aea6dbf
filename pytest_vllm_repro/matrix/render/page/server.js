// "My server": the features that the reader uses, ticked or read from a command. catalogue/features.py has the rules.

const NONE = "none";
const FEATURES = [...new Set(data.rows.flatMap(({ features }) => features))].sort((one, other) => one.localeCompare(other));
const ticked = () => (view.uses ? view.uses.split(",").filter((name) => name !== NONE) : FEATURES);
const reachesMe = (row) => row.features.every((name) => ticked().includes(name));

function optionsIn(command) {
  const text = command.replace(/\\\s|["']/g, " ");
  const options = [...text.matchAll(/(?<!\S)(--?[a-z][\w-]*)(?:\.[\w.-]+)?(?:[=\s]+(?!--?[a-z])(\S+))?/gi)].map(([, flag, value = "true"]) => {
    const name = flag.replace(/^-+/, "").replaceAll("-", "_");
    return [Object.hasOwn(data.shortFlags, name) ? data.shortFlags[name] : name, value];
  });
  return [["model", text.match(/\bserve\s+(?!-)(\S+)/)?.[1] ?? ""], ...options];
}

function featuresIn(command) {
  const whole = (pattern, text) => new RegExp(`^(?:${pattern})$`).test(text);
  const found = optionsIn(command).flatMap(([name, value]) =>
    data.rules.filter(([, option, fits]) => whole(option, name) && whole(fits, value.toLowerCase())).map(([feature]) => feature.replace("{}", () => value)),
  );
  // A config file or a variable may turn on anything.
  const isSpelledOut = !optionsIn(command).some(([name, value]) => name === "config" || (value.includes("$") && data.rules.some(([, option]) => whole(option, name))));
  return FEATURES.filter((name) => !isSpelledOut || found.includes(name));
}

function use(features) {
  change({ uses: features.length === FEATURES.length ? "" : features.join(",") || NONE });
}

// The command may hold a key, so only the features go into the address.
function addServer() {
  byId("server").hidden = !FEATURES.length;
  byId("serving").addEventListener("input", ({ target }) => use(target.value.trim() ? featuresIn(target.value) : FEATURES));
  for (const name of FEATURES) {
    const onchange = () => use([...byId("features").querySelectorAll(":checked")].map(({ value }) => value));
    byId("features").append(element("label", {}, element("input", { type: "checkbox", value: name, onchange }), ` ${name}`));
  }
  byId("plain").onclick = () => use([]);
  byId("server").open = Boolean(new URLSearchParams(location.hash.slice(1)).get("uses"));
}

function drawServer() {
  for (const box of byId("features").querySelectorAll("input")) box.checked = ticked().includes(box.value);
  const others = data.rows.filter((row) => !reachesMe(row)).length;
  byId("left-out").textContent = others ? `${counted(others, "case")} left out, for features that you do not use.` : "";
}
