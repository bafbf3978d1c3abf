"""A process reads equal tokenizers once, and never takes one for another."""

import shutil

from support import load_tokenizer


def test_a_copy_of_a_tokenizer_is_not_read_again_until_one_of_its_files_changes(tmp_path, models):
    first = load_tokenizer(models["student"])
    folder = shutil.copytree(models["left"], tmp_path / "copy")  # It has other weights.
    second = load_tokenizer(str(folder))
    assert second.inner.backend_tokenizer is first.inner.backend_tokenizer
    second.inner.chat_template = "changed"
    assert load_tokenizer(str(folder)).chat_template == first.chat_template
    for template in ("{{ messages[0].content }}!", "{{ messages[0].content }}?"):
        (folder / "chat_template.jinja").write_text(template)
        assert load_tokenizer(str(folder)).chat_template == template
