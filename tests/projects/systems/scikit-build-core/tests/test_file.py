import demo


def test_the_source_folder_is_cut_off():
    assert demo.file() == "csrc/module.c"
