"""gRPC's standard health check, with its makers' client."""

from contextlib import contextmanager

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from support.serving import DIGITS, reload, server

from asyncnnfw.serve._grpc.health import MAX_WATCHES, Health
from asyncnnfw.serve._repository import Repository

SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING
UNKNOWN = HealthCheckResponse.SERVICE_UNKNOWN


@contextmanager
def serving(*arguments):
    """The server has a token, which the client lacks."""
    with (
        server(*arguments, "--grpc-port=0", under=["env", "ASYNCNNFW_TOKEN=a"]) as (process, _),
        grpc.insecure_channel(process.grpc, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        yield process, HealthStub(channel)


def test_check_knows_the_server_and_its_models():
    with serving(DIGITS) as (_, health):
        for service in "", "inference.GRPCInferenceService", "digits":
            assert health.Check(HealthCheckRequest(service=service)).status == SERVING
        call = health.Check.future(HealthCheckRequest(service="other"))
        assert call.code() == grpc.StatusCode.NOT_FOUND and "digits" not in call.details()
        large = HealthCheckRequest(service="a" * 10**5)
        for call in health.Check.future(large), health.Watch(large):
            assert call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_watch_follows_a_model_and_does_not_hold_up_a_stop(tmp_path):
    (config := tmp_path / "server.toml").write_text(f'[models.first]\npath = "{DIGITS}"\n')
    with serving("--config", config, "--drain-seconds=100000") as (process, health):
        whole, second = (health.Watch(HealthCheckRequest(service=s)) for s in ("", "second"))
        assert (next(whole).status, next(second).status) == (SERVING, UNKNOWN)
        config.write_text(f'{config.read_text()}[models.second]\npath = "{DIGITS}"\n')
        reload(process)
        assert SERVING in (each.status for each in second)
        process.terminate()
        for watch in whole, second:
            assert next(watch).status == NOT_SERVING
            assert watch.code() == grpc.StatusCode.UNAVAILABLE
        assert (process.wait(), process.stderr.read()) == (0, "")


def test_a_connection_has_a_limit_of_watches():
    with serving(DIGITS) as (_, health):
        watches = [health.Watch(HealthCheckRequest()) for _ in range(MAX_WATCHES)]
        assert {next(watch).status for watch in watches} == {SERVING}
        assert "16 watches" in health.Watch(HealthCheckRequest()).details()
        watches[0].cancel()
        while True:
            try:
                assert next(health.Watch(HealthCheckRequest())).status == SERVING
                break
            except grpc.RpcError as error:  # The server has yet to hear of the cancellation.
                assert error.code() == grpc.StatusCode.UNAVAILABLE


def test_a_server_that_is_loading_is_not_serving():
    repository = Repository({})
    repository.starting, repository.loading = True, ["digits"]
    assert [Health(repository).check(name) for name in ("", "digits")] == [NOT_SERVING] * 2
