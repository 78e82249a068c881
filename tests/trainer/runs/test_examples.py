import doctest

from mixres_trainer import Arrays, Run, deploy, evaluate, export, fit


def test_the_examples_in_the_public_docstrings_run(tmp_path, monkeypatch):
    """They share a folder, as the later ones open the run that `fit`'s writes, but no variables."""
    monkeypatch.chdir(tmp_path)
    for each in (Arrays, fit, Run, evaluate, export, deploy):
        example = doctest.DocTestParser().get_doctest(each.__doc__, {}, each.__name__, None, None)
        failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
        assert attempted
        assert not failed
