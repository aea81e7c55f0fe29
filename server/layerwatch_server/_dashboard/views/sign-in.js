import { signIn } from "../core/api.js";
import { h } from "../core/dom.js";
import { field, form } from "../parts/controls.js";

export default function signInView(page, cause, onSignedIn) {
  const input = h("input", { name: "token", type: "password", required: true, size: 44 });
  async function submit({ token }) {
    await signIn(token.trim());
    onSignedIn();
  }
  page.show(
    "Sign in",
    h(
      "section.card.narrow",
      h("h1", "Sign in"),
      cause && h("p.problem", cause),
      h("p", "This server needs a token. It is kept in this browser until you sign out."),
      form("form.row", submit, field("Token", input), h("button.primary", "Sign in")),
      h("p.faint", "Whoever runs the server makes one with:"),
      h("pre", "layerwatch-server token create --data DIR --project NAME --role read"),
    ),
  );
  input.focus();
}
