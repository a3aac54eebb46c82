import htpy as h

from wheelgrid.report.markup import badge, render


def test_text_and_attributes_can_neither_be_markup_nor_reorder_the_page():
    page = render(h.p(title="\x1b\u202e")[badge('"><b>'), "\udc80\n"])
    assert (
        page == '<p title="\ufffd\ufffd"><span class="badge &#34;&gt;&lt;b&gt;">&#34;&gt;&lt;b&gt;</span>\ufffd\n</p>\n'
    )
