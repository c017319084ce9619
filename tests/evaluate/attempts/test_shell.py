"""A placeholder in a shell's script stays one word. The shell itself is the judge."""

import subprocess

import pytest

from peft_materialize.common.errors import MaterializeError
from peft_materialize.evaluate.attempts.evaluators.command import filled_in

SHOW = r"printf '[%s]'"


def printed(command, value):
    return subprocess.run(filled_in(command, {"results": value}), capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    "value", ["/plain/path", "/llm evals", "/it's", '/a"b', "/$HOME `id`", "/a\\b;c", "/*", "/a\nb"]
)
@pytest.mark.parametrize(
    "script",
    [
        f"{SHOW} {{results}}/x",
        f'{SHOW} "{{results}}/x"',
        f"{SHOW} '{{results}}/x'",
        f'echo "it\'s" > /dev/null; {SHOW} {{results}}/x',
        f"# it's a comment\n{SHOW} {{results}}/x",
        f'{SHOW} "$(printf %s {{results}})/x"',
        f'folder={{results}}; ({SHOW} "$folder"/x)',
        f"true inspect eval {{results}} && {SHOW} {{results}}/x",
    ],
)
def test_a_path_stays_one_word(script, value):
    assert printed(["sh", "-c", script], value) == f"[{value}/x]"


@pytest.mark.parametrize("shell", [["env", "A=1", "bash", "-euo", "pipefail", "-c"], ["/bin/bash", "-ec"]])
def test_the_shell_may_follow_another_program_and_have_options(shell):
    assert printed([*shell, f'{SHOW} {{results}} "$0"', "{results}"], "/a b") == "[/a b][/a b]"


@pytest.mark.parametrize(
    "script", ['sh -c "ls {results}"', "eval ls {results}", "echo `ls {results}`", "sh <<END\nls {results}\nEND"]
)
def test_a_path_that_a_second_shell_would_split_is_refused(script):
    with pytest.raises(MaterializeError, match="MATERIALIZE_RESULTS"):
        filled_in(["sh", "-c", script], {"results": "/llm evals"})
    assert filled_in(["sh", "-c", script], {"results": "/plain"})[2] == script.replace("{results}", "/plain")


@pytest.mark.parametrize("script", ["sh -c \"printf %s '{results}'\"", "sh <<END\nprintf %s '{results}'\nEND"])
def test_a_placeholder_that_the_user_quoted_for_a_second_shell_is_filled_in(script):
    assert printed(["sh", "-c", script], "/llm evals") == "/llm evals"
