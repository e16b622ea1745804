"""Doing in a browser what a reader does, and reading what they would see."""

from cli.harness import wait_until
from ui.browser import look_like


def find(browser, selector):
    return browser.find_element("css selector", selector)


def texts_of(browser, selector):
    """In one step, since a live page may replace an element."""
    script = "return [...document.querySelectorAll(arguments[0])].map(each => each.innerText)"
    return browser.execute_script(script, selector)


def text_of(browser, selector):
    return next(iter(texts_of(browser, selector)), None)


def wait_to_read(browser, selector, words):
    wait_until(lambda: words in (text_of(browser, selector) or ""), words)


def follow(browser, action):
    """Do what leads to another page, and wait for it."""
    browser.execute_script("window.left = true")
    action()
    arrived = "return !window.left && document.readyState == 'complete'"
    wait_until(lambda: browser.execute_script(arrived), "the next page")


def check_page(browser, under):
    """It has no markup from the job, loads only its own files, and fits a phone."""
    assert browser.find_elements("css selector", "main script, img[onerror]") == []
    loaded = browser.execute_script("return performance.getEntriesByType('resource')")
    assert [each["name"] for each in loaded if not each["name"].startswith(under)] == []
    assert browser.get_log("browser") == []
    look_like(browser, width=360, dark=True)
    assert browser.execute_script("return document.documentElement.scrollWidth") == 360
    dark = find(browser, "body").value_of_css_property("background-color")
    look_like(browser, width=1280)
    assert find(browser, "body").value_of_css_property("background-color") != dark
