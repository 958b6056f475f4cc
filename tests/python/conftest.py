"""A test marked `ranks(2, 3)` runs on every rank of a job, once for each of those sizes.

Its `stage` and `transport` arguments, unless it sets them itself, take every value.
A test marked `cmake("examples/cpp")` gets the folder of that project's build as `built`.
"""

import contextlib
import inspect

import pytest
from processes import ROOT, Build, start_servers, stop_servers
from rank_pool import RankPool

_pools = {}


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*sizes, **environment): run on each rank of a job")
    config.addinivalue_line("markers", "cmake(project): build it against the installed package")


@pytest.fixture(autouse=True)
def job_size():
    """Only here to be parametrized."""


def pytest_generate_tests(metafunc):
    given = ",".join(str(mark.args[0]) for mark in metafunc.definition.iter_markers("parametrize"))
    if marker := metafunc.definition.get_closest_marker("ranks"):
        metafunc.parametrize("job_size", marker.args, ids=lambda size: f"{size}ranks")
    for name, values in (("stage", [0, 1, 2, 3]), ("transport", ["auto", "c10d"])):
        if name in metafunc.fixturenames and name not in given:
            metafunc.parametrize(name, values)


@pytest.fixture(scope="session", autouse=True)
def servers(request):
    """Those that the marked tests will need import torch side by side, not each in its turn."""
    marks = (mark for item in request.session.items for mark in item.iter_markers("ranks"))
    start_servers(max((max(mark.args) for mark in marks), default=0))


@pytest.fixture(scope="session", autouse=True)
def builds(request, tmp_path_factory):
    """They start with the first test, to use the time in which ranks wait for each other."""
    projects = {
        mark.args[0] for item in request.session.items for mark in item.iter_markers("cmake")
    }
    with contextlib.ExitStack() as stack:
        yield {
            project: stack.enter_context(Build(ROOT / project, tmp_path_factory.mktemp("build")))
            for project in projects
        }


@pytest.fixture
def built(request, builds):
    return builds[request.node.get_closest_marker("cmake").args[0]].finish()


def run_on_ranks(size, function, arguments, environment):
    key = (size, *environment.items())
    if key not in _pools:
        _pools[key] = RankPool(size, environment)
    if problem := _pools[key].run(function.__module__, function.__name__, arguments):
        _pools.pop(key).close()
        pytest.fail(problem, pytrace=False)


@pytest.fixture
def on_ranks():
    """For a test of several jobs: `on_ranks(3, function, **arguments)`."""
    return lambda size, function, **arguments: run_on_ranks(size, function, arguments, {})


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("ranks")
    if marker is None:
        return None
    function = pyfuncitem.function
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(function).parameters}
    run_on_ranks(pyfuncitem.funcargs["job_size"], function, arguments, marker.kwargs)
    return True


def pytest_sessionfinish():
    for pool in _pools.values():
        pool.close()
    stop_servers()
