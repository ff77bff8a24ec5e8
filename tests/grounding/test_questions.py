from georeason.grounding.questions import questions


def test_a_sheet_as_a_spreadsheet_saves_it(tmp_path):
    text = 'Survey 3\r\nQuestion;File name\r\n"the\xa0ship;  left";a\\b.png\r\n;\r\n'
    (path := tmp_path / "q.CSV").write_bytes(text.encode("utf-8-sig"))
    assert [(q.id, q.image, q.query) for q in questions(path)] == [("1", tmp_path / "a" / "b.png", "the ship; left")]
