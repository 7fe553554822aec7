"""Reads a report as a browser would, less its style and script."""

from html.parser import HTMLParser


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.tables, self._is_in_cell = [], False  # each a list of rows of the cells' text
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)
        if tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif tag in ("td", "th"):
            self.tables[-1][-1].append("")
            self._is_in_cell = True

    def handle_endtag(self, tag):
        self._is_in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        if self.cdata_elem is None:
            self.text += data
        if self._is_in_cell:
            self.tables[-1][-1][-1] += data
