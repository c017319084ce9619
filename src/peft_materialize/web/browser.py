"""What runs in the browser: the styles, and the scripts that name the tab and keep the form across a reload."""

import json
from collections.abc import Sequence

CSS = """
.gradio-container .app { padding: 8px 16px !important; }
#outcome { position: sticky; top: 8px; align-self: flex-start; max-width: 100%; scroll-margin-top: 8px; }
#status .html-container { padding: 0; }
#status p, #status summary, #status code { overflow-wrap: anywhere; white-space: pre-wrap; }
#status h2 { font-size: 1rem; }
#status pre { overflow-x: auto; }
#status progress { width: 100%; }
#status .notice { border-left: 4px solid; padding: .4rem .8rem; }
#outcome:not(:has(.refused)) #accept { display: none; }
@media (max-width: 720px) { #outcome { min-height: 95vh; } }
"""

# Gradio's session ends with a reload, and sessionStorage lasts as long as the tab. But a tab that is opened from this
# one starts with a copy of it. The copy says that the page is still open, which a reloaded page never finds.
# The last listener drops the second click of a double click, which would otherwise start the same job again.
_START = """
if (!window.materializeTab) {
    const isCopy = sessionStorage.materializeIsOpen && !document.wasDiscarded;
    if (isCopy || !sessionStorage.materializeTab) {
        sessionStorage.materializeTab = crypto.getRandomValues(new Uint32Array(4)).join("-");
    }
    window.materializeTab = sessionStorage.materializeTab;
    window.materializeFormAtLoad = sessionStorage.materializeForm ?? "{}";
    sessionStorage.materializeIsOpen = "yes";
    addEventListener("pageshow", () => sessionStorage.materializeIsOpen = "yes");
    addEventListener("pagehide", () => sessionStorage.removeItem("materializeIsOpen"));
    addEventListener("click", (event) => {
        if (event.detail > 1 && event.target.closest("#preview, #merge, #accept")) event.stopPropagation();
    }, true);
}
"""
_SCROLL = """
const outcome = document.querySelector("#outcome");
if (outcome.getBoundingClientRect().top > innerHeight / 4) outcome.scrollIntoView();
"""
_ADD_TAB = "return [...values.slice(0, -1), window.materializeTab];"

# Each of these scripts runs before a handler, and replaces its last input.
WITH_TAB = f"(...values) => {{ {_START} {_ADD_TAB} }}"
WITH_TAB_IN_VIEW = f"(...values) => {{ {_START} {_SCROLL} {_ADD_TAB} }}"
WITH_SAVED_FORM = f"() => {{ {_START} return [window.materializeFormAtLoad]; }}"
# A value that differs each time, so that setting it makes a hidden field fire its change event.
NEW_VALUE = "() => String(Math.random())"


def save_form(names: Sequence[str]) -> str:
    """Return a script that takes the values of these fields, and saves them for the next reload of the tab."""
    pairs = f"{json.dumps(names)}.map((name, index) => [name, values[index]])"
    return (
        f"(...values) => {{ {_START} sessionStorage.materializeForm = JSON.stringify(Object.fromEntries({pairs})); }}"
    )
