from scripts.write_op_table import PAGE, page


def test_the_op_page_is_current():
    assert PAGE.read_text("utf-8") == page(), "Run: python -m scripts.write_op_table"
