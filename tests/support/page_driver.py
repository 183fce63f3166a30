"""A page object that drives the web page in Chromium and collects browser errors."""

import re
from base64 import b64encode
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.processes import require_executable

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
TIMEOUT_MILLISECONDS = 90_000  # Long enough for a machine under load.
MAX_TAB_PRESSES = 80

_DISPATCH_IMAGE_EVENT_SCRIPT = """([eventType, encodedImage]) => {
    const bytes = Uint8Array.from(atob(encodedImage), (character) => character.charCodeAt(0));
    const transfer = new DataTransfer();
    transfer.items.add(new File([bytes], "image.jpg"));
    const options = { bubbles: true, cancelable: true, dataTransfer: transfer, clipboardData: transfer };
    const EventClass = eventType === "drop" ? DragEvent : ClipboardEvent;
    document.body.dispatchEvent(new EventClass(eventType, options));
}"""


@contextmanager
def launch_chromium():
    executable = require_executable("chromium")
    expect.set_options(timeout=TIMEOUT_MILLISECONDS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS)


class PageDriver:
    """A browser context with a single page.

    `errors` collects script errors, console errors, native dialogs, and requests outside `base_url`.
    """

    def __init__(self, browser, base_url, **context_options):
        self.base_url = base_url
        self.errors = []
        self.context = browser.new_context(**{"locale": "en-GB", "timezone_id": "Asia/Tokyo"} | context_options)
        self.context.set_default_timeout(TIMEOUT_MILLISECONDS)
        self.page = self.context.new_page()
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.on("dialog", self._handle_native_dialog)
        self.page.on("console", self._handle_console_message)
        self.page.on("request", self._handle_request)
        self.main = self.page.get_by_role("main")
        self.dialog = self.page.get_by_role("dialog")

    def _handle_native_dialog(self, dialog):
        self.errors.append(dialog.type)
        dialog.dismiss()

    def _handle_console_message(self, message):
        # Chromium logs every 4xx response, including those that the page handles, such as a camera without a frame.
        url = message.location["url"]
        is_expected_response = re.search(r"status of (401|404|409|412|422)", message.text) and "/v1/" in url
        if message.type == "error" and not is_expected_response:
            self.errors.append(f"{message.text} at {url}")

    def _handle_request(self, request):
        if not request.url.startswith((f"{self.base_url}/", "data:")):
            self.errors.append(f"unexpected request to {request.url}")

    def sign_in(self, api_key):
        self.page.goto(f"{self.base_url}/")
        self.page.get_by_label("Key").fill(api_key)
        self.page.keyboard.press("Enter")
        expect(self.title).to_have_text("Live")
        return self

    @property
    def title(self):
        return self.page.get_by_role("heading", level=1)

    def open_route(self, route, expected_title):
        self.page.evaluate("(route) => { location.hash = route; }", route)
        expect(self.title).to_have_text(expected_title)

    def get_button(self, name, container=None):
        return (container or self.main).get_by_role("button", name=name, exact=True)

    def get_region(self, name):
        return self.page.get_by_role("region", name=name, exact=True)

    def select_menu_item(self, menu, item, container=None):
        menu_element = (container or self.main).locator("details", has=self.page.get_by_text(menu, exact=True))
        menu_element.locator("summary").click()
        menu_element.get_by_text(item, exact=True).click()

    def fill_dialog(self, **fields):
        """Fill the inputs of the open dialog. Each keyword is the prefix of a label."""
        for label, text in fields.items():
            self.dialog.get_by_label(re.compile(f"^{label}")).fill(text)

    def submit_dialog(self, button_name, **fields):
        """Fill `fields`, click the button `button_name`, and wait until that button is removed."""
        self.fill_dialog(**fields)
        self.get_button(button_name, self.dialog).click()
        expect(self.get_button(button_name, self.dialog)).to_have_count(0)

    def upload_images(self, trigger, *jpeg_images):
        """Click the locator `trigger`, and pass `jpeg_images` (bytes) to the file chooser that it opens."""
        with self.page.expect_file_chooser() as chooser:
            trigger.click()
        files = [{"name": "image.jpg", "mimeType": "image/jpeg", "buffer": jpeg} for jpeg in jpeg_images]
        chooser.value.set_files(files)

    def dispatch_image_event(self, event_type, jpeg):
        """Dispatch an event that carries the file `jpeg`. `event_type` is "drop" or "paste"."""
        self.page.evaluate(_DISPATCH_IMAGE_EVENT_SCRIPT, [event_type, b64encode(jpeg).decode()])

    def download_export(self, item):
        """Select `item` in the Export menu, and return the file name and text of the download."""
        with self.page.expect_download() as download:
            self.select_menu_item("Export", item)
        return download.value.suggested_filename, download.value.path().read_text("utf-8-sig")

    def focus_with_tab_key(self, target):
        """Press Tab until the locator `target` has the focus, and assert that it shows a focus outline."""
        expect(target).to_be_visible()
        for _ in range(MAX_TAB_PRESSES):
            if target.evaluate("(node) => node === document.activeElement"):
                break
            self.page.keyboard.press("Tab")
        expect(target).to_be_focused()
        expect(target).to_have_css("outline-style", "solid")

    def measure_horizontal_overflow(self):
        """Wait for loading to finish, and return the largest overflow of the page or a dialog, in pixels."""
        expect(self.page.locator(".loading")).to_have_count(0)
        return self.page.locator("html, dialog").evaluate_all(
            "(nodes) => Math.max(...nodes.map((node) => node.scrollWidth - node.clientWidth))"
        )
