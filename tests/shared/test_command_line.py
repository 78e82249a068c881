from dataclasses import dataclass
from typing import Annotated

import pytest
from typer import Argument, Option
from typer.testing import CliRunner

from mixres_shared.command_line import App, FlagGroup


@dataclass(frozen=True, kw_only=True)
class Size(FlagGroup):
    title = "Sizing"

    width_mm: Annotated[int, Option("--width", min=1, help="The width.")] = 10


@dataclass(frozen=True, kw_only=True)
class DeepSize(Size):
    depth: Annotated[int | None, Option(help="The depth.")] = None


@dataclass(frozen=True, kw_only=True)
class Finish(FlagGroup):
    title = "Finishing"

    colour: Annotated[list[str] | None, Option(help="A colour.")] = None


@pytest.fixture
def calls():
    return []


@pytest.fixture
def invoke(calls):
    def build(
        size: DeepSize,
        thing: Annotated[str, Argument(help="What to build.")],
        finish: Finish,
        quick: Annotated[bool, Option("--quick", help="Hurry.")] = False,
    ):
        """Build a thing."""
        calls.append((thing, size, finish, quick))

    def list_things():
        """List the things."""
        calls.append("listed")

    app = App("A workshop.")
    app.add(build, example="shop build box --width 3\nshop build lid")
    app.add(list_things, name="list", example="shop list")
    return lambda line: CliRunner().invoke(app, line.split())


def test_a_command_receives_its_groups_built_from_the_flags(invoke, calls):
    assert invoke("build box --width 3 --colour red --depth 4 --colour blue --quick").exit_code == 0
    assert calls == [("box", DeepSize(width_mm=3, depth=4), Finish(colour=["red", "blue"]), True)]


def test_flags_that_are_left_out_take_their_groups_defaults(invoke, calls):
    invoke("build box")
    assert calls == [("box", DeepSize(), Finish(), False)]


def test_a_groups_flag_is_checked_before_the_command_runs(invoke, calls):
    result = invoke("build box --width 0")
    assert (result.exit_code, calls) == (2, [])
    assert "--width" in result.output


def test_help_lists_each_group_under_its_title_and_ends_with_the_example(invoke):
    text = invoke("build --help").output
    order = "Build a thing.|Arguments:|Options:|--quick|Sizing:|--width|--depth|Finishing:|--colour|Example:"
    places = [text.index(each) for each in order.split("|")]
    assert places == sorted(places)
    assert text.endswith("Example:\n  shop build box --width 3\n  shop build lid\n")


def test_a_command_may_be_named_apart_from_its_function_and_has_no_empty_sections(invoke, calls):
    invoke("list")
    assert calls == ["listed"]
    assert "List the things." in invoke("--help").output
    assert "Arguments" not in invoke("list --help").output


def test_a_flag_that_a_command_and_its_group_both_declare_is_refused():
    def clash(size: Size, width_mm: int = 1): ...

    with pytest.raises(ValueError, match="width_mm"):
        App("A workshop.").add(clash, example="shop clash")
