import pytest

from graftlm.tables.values.texts import has_html, strip_html


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("One.<br /><br />Two.", "One.\nTwo."),
        ("<P CLASS=x>A <b>bo</b>ld  one</P>\n<ul><li>a<li>b</ul>", "A bold one\na\nb"),
        ("Fish &amp; chips&nbsp;&#233; &lt;b&gt; &amp;lt;", "Fish & chips é <b> &lt;"),
        ("<style>p {}</style><script>if (a<b) x()</script><!-- <p>no</p> -->Text", "Text"),
        ('<a href="?a>b">a < b</a> <3 <name> ?a=1&copy=2 x<y', "a < b <3 <name> ?a=1&copy=2 x<y"),
        ("<table><tr><td>a</td><td>b</td></tr><tr><td>c</td></tr></table>", "a b\nc"),
    ],
)
def test_html_is_stripped(html, text):
    assert has_html(html)
    assert strip_html(html) == text


@pytest.mark.parametrize("text", ["a < b", "<3", "a<b and c>d", "R&D;  two\n\nlines", "<me@example.org>", ""])
def test_plain_text_is_left_alone(text):
    assert not has_html(text)
    assert strip_html(text) == text


def test_a_sloppy_tag_goes_with_its_closing_tag():
    assert strip_html("<div contenteditable><font face=Arial Black>a<b and c>d</font></div>") == "a<b and c>d"
