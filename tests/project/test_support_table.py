from scripts import support_table


def test_the_support_table_is_current():
    assert support_table.PAGE.read_text() == support_table.render(), "run: make support-table"
