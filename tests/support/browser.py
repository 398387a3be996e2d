"""Locators and actions for dashboard pages in Playwright."""

from playwright.async_api import expect

from tests.support.waiting import wait_until


def get_link(page, name):
    return page.get_by_role("link", name=name, exact=True)


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def get_definition(page, name):
    return page.locator(f"dt:text-is('{name}') + dd")


async def expect_text(page, text):
    await expect(page.get_by_role("main")).to_contain_text(text)


async def wait_for_text(page, text):
    """Reload `page` until it contains `text`, since history is written asynchronously."""

    async def has_text_after_reload():
        await page.wait_for_load_state()  # Chromium can refuse a reload during a navigation
        await page.reload()
        return text in await page.get_by_role("main").inner_text()

    await wait_until(has_text_after_reload, interval=0.3)


async def click_menu_item(page, action):
    await page.get_by_label("More actions").click()
    await page.locator(".menu").get_by_text(action).click()


async def copy_to_clipboard(page, label):
    await get_button(page, f"Copy {label}").click()
    await expect_text(page, "Copied")
    return await page.evaluate("navigator.clipboard.readText()")
