import { hasToken, signIn } from "../core/api.js";
import { h } from "../core/dom.js";
import { field, form } from "../parts/controls.js";

export default function signInView(page, refusal, onSignedIn) {
  const input = h("input", { name: "token", type: "password", required: true, size: 44 });
  async function submit({ token }) {
    await signIn(token.trim());
    onSignedIn();
  }
  const entry = form("form.row", submit, field("Token", input), h("button.primary", "Sign in"));
  const content = refusal.isPrivate
    ? [
        h(
          "p",
          "This server is private to the user who started it. If that is you, run this there:",
        ),
        h("pre", `layerwatch open --url ${location.origin}`),
        h("p", "Its link signs this browser in. Through a tunnel, paste what this prints:"),
        h("pre", "layerwatch token"),
        entry,
        h("p.faint", "Other users can start a server of their own, or ask to have it shared."),
      ]
    : [
        hasToken() && h("p.problem", refusal.message),
        h("p", "This server needs a token. It is kept in this browser until you sign out."),
        entry,
        h("p.faint", "Whoever runs the server makes one with:"),
        h("pre", "layerwatch-server token create --data DIR --project NAME --role read"),
      ];
  page.show("Sign in", h("section.card.narrow", h("h1", "Sign in"), content));
  input.focus();
}
