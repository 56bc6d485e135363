"""FlashInfer-Bench's routes, and KernelGYM's."""

import asyncio
import json
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from fastapi import Body, FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from pydantic import BaseModel, Discriminator, Tag

from kernelgauge import __version__
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.errors import InputError, KernelgaugeError
from kernelgauge.formats import Definition
from kernelgauge.serving import kernelgym
from kernelgauge.serving.bodies import (
    LONGEST_WAIT_S,
    MOST_TASK_IDS,
    Batch,
    Receipt,
    Submission,
    Task,
)
from kernelgauge.serving.service import Service
from kernelgauge.serving.store import QueueFull, UnknownTask
from kernelgauge.serving.waiting import WaitingRoom

_STATUSES: dict[type, int] = {InputError: 400, UnknownTask: 404, QueueFull: 429}
_FAULTS_SHOWN = 10
_FLASHINFER, _KERNELGYM = _KINDS = "FlashInfer-Bench", "KernelGYM"


def _kind_of(body: object) -> str:
    return _KERNELGYM if isinstance(body, dict) and "kernel_code" in body else _FLASHINFER


_EitherBody = Annotated[
    Annotated[Submission, Tag(_FLASHINFER)] | Annotated[kernelgym.Candidate, Tag(_KERNELGYM)],
    Discriminator(_kind_of),
    Body(),
]


def application(service: Service, room: WaitingRoom, stop: Callable[[], None]) -> FastAPI:
    # No Swagger page: it would load another site's scripts into an origin that can run code.
    app = FastAPI(
        title="Kernelgauge",
        version=__version__,
        openapi_url="/docs",
        docs_url=None,
        redoc_url=None,
        strict_content_type=False,  # `Access` refuses requests from other sites' pages
    )
    app.add_exception_handler(KernelgaugeError, _refuse)
    app.add_exception_handler(RequestValidationError, _refuse)
    app.add_exception_handler(400, _refuse_unreadable)
    _add_server_routes(app, service, stop)
    _add_dataset_routes(app, service.dataset)
    _add_task_routes(app, service, room)
    _add_trainer_routes(app, service, room)
    return app


def _add_server_routes(app: FastAPI, service: Service, stop: Callable[[], None]) -> None:
    @app.get("/")
    async def root() -> dict[str, Any]:
        """The server's name, version and routes"""
        endpoints = [
            {"method": method, "path": route.path_format, "description": route.description}
            for route in app.routes
            if isinstance(route, APIRoute)
            for method in route.methods or ()
        ]
        return {"name": app.title, "version": app.version, "docs": "/docs", "endpoints": endpoints}

    @app.get("/health")
    def health() -> dict[str, Any]:
        """The devices, and how many tasks wait for one"""
        devices = service.health()
        return {
            **(
                {"status": "error", "detail": fault}
                if (fault := service.store.current_fault())
                else {"status": "ok"}
            ),
            "workers": [{"device": name, "healthy": works} for name, works in devices.items()],
            "queue_size": max(0, service.store.count_unfinished() - sum(devices.values())),
        }

    @app.post("/shutdown")
    async def shutdown() -> dict[str, str]:
        """Stop. Unfinished tasks go on after the next start"""
        stop()
        return {"status": "shutting_down"}


def _add_dataset_routes(app: FastAPI, dataset: TraceSet) -> None:
    workloads = {
        t.workload.uuid: t.workload for group in reversed(dataset.workloads.values()) for t in group
    }

    def find(name: str) -> Definition:
        if name not in dataset.definitions:
            raise HTTPException(404, f"Definition not found: {name}")
        return dataset.definitions[name]

    @app.get("/definitions")
    async def list_definitions() -> list[dict[str, str | None]]:
        """The definitions' names and descriptions"""
        return [
            {"name": d.name, "description": d.description} for d in dataset.definitions.values()
        ]

    @app.get("/definitions/{name:path}/workloads")
    def list_workloads(name: str) -> Response:
        """A definition's workloads"""
        return _json([trace.workload for trace in dataset.workloads.get(find(name).name, ())])

    @app.get("/definitions/{name:path}")
    async def get_definition(name: str) -> Response:
        """One definition"""
        return _json(find(name))

    @app.get("/workloads/{uuid:path}")
    async def get_workload(uuid: str) -> Response:
        """One workload"""
        if uuid not in workloads:
            raise HTTPException(404, f"Workload not found: {uuid}")
        return _json(workloads[uuid])


def _add_task_routes(app: FastAPI, service: Service, room: WaitingRoom) -> None:
    @app.post("/evaluate")
    async def evaluate(body: _EitherBody, request: Request) -> Receipt | kernelgym.Result:
        """Submit a solution. With KernelGYM's body, wait for its result"""
        if isinstance(body, Submission):
            return await asyncio.to_thread(service.submit, body)
        own_id = await asyncio.to_thread(_submit, service, body)
        await room.wait([own_id], LONGEST_WAIT_S, request.receive)
        return await asyncio.to_thread(_result, service, body, own_id)

    @app.delete("/tasks/{task_id:path}")
    def cancel_task(task_id: str) -> dict[str, str]:
        """Cancel a task that has not finished"""
        service.cancel(task_id)
        return {"message": f"Task {task_id} is cancelled"}

    @app.post("/tasks/batch", response_model=list[Task])
    async def get_tasks(batch: Batch, request: Request) -> Response:
        """Many tasks, after waiting up to `timeout` seconds for all of them"""
        if len(batch.task_ids) > MOST_TASK_IDS:
            raise HTTPException(413, f"there are over {MOST_TASK_IDS} task_ids; ask for fewer")
        await room.wait(batch.task_ids, min(batch.timeout, LONGEST_WAIT_S), request.receive)
        return await asyncio.to_thread(lambda: _json([*map(service.store.task, batch.task_ids)]))

    @app.get("/tasks/{task_id:path}", response_model=Task)
    async def get_task(
        task_id: str,
        request: Request,
        timeout: Annotated[float, Query(ge=0, le=LONGEST_WAIT_S)] = 0,
    ) -> Response:
        """One task, after waiting up to `timeout` seconds for it"""
        await request.body()  # what is received after it is the client's going away
        await room.wait([task_id], timeout, request.receive)
        return await asyncio.to_thread(lambda: _json(service.store.task(task_id)))


def _add_trainer_routes(app: FastAPI, service: Service, room: WaitingRoom) -> None:
    @app.post("/evaluate/batch")
    async def evaluate_batch(batch: kernelgym.Candidates, request: Request) -> kernelgym.Results:
        """KernelGYM's: submit many candidates, and wait for their results"""
        if len({each.task_id for each in batch.tasks}) < len(batch.tasks):
            raise InputError("tasks: two have the same task_id; give each its own")
        refused, own_ids = {}, {}
        for each in batch.tasks:
            try:
                own_ids[each.task_id] = await asyncio.to_thread(_submit, service, each)
            except InputError as error:
                refused[each.task_id] = kernelgym.Result(
                    task_id=each.task_id,
                    status="failed",
                    error_message=str(error),
                    error_code="VALIDATION_ERROR",
                )
        await room.wait([*own_ids.values()], LONGEST_WAIT_S, request.receive)
        of_batch = batch.warnings()
        results = (
            refused.get(each.task_id) or _result(service, each, own_ids[each.task_id], of_batch)
            for each in batch.tasks
        )
        return kernelgym.results_of(batch.batch_id, await asyncio.to_thread(list, results))

    @app.get(
        "/status/{task_id:path}", response_model_include={"task_id", "status", "error_message"}
    )
    @app.get("/results/{task_id:path}")
    def get_result(task_id: str) -> kernelgym.Result:
        """KernelGYM's: a candidate's status, or its result"""
        return kernelgym.result_of(service.store.task(task_id))


def _submit(service: Service, candidate: kernelgym.Candidate) -> str:
    submission = candidate.as_submission(service.finds_decoys)
    return service.submit(submission, candidate.task_id, candidate.force_refresh).task_id


def _result(
    service: Service, candidate: kernelgym.Candidate, own_id: str, of_batch: Sequence[str] = ()
) -> kernelgym.Result:
    result = kernelgym.result_of(service.store.task(own_id))
    result.task_id = candidate.task_id
    if warnings := [*of_batch, *candidate.warnings()]:
        result.metadata["warnings"] = warnings
    return result


def _json(content: BaseModel | list[Any]) -> Response:
    """As the records write themselves, which keeps a NaN valid JSON."""
    if isinstance(content, list):
        text = f"[{','.join(record.model_dump_json() for record in content)}]"
    else:
        text = content.model_dump_json()
    return Response(text, media_type="application/json")


def _refuse_unreadable(request: Request, error: Exception) -> Response:
    """FastAPI keeps the cause to itself."""
    is_deep = isinstance(error.__cause__, RecursionError)
    cause = "it is nested too deeply" if is_deep else str(error.__cause__)[:200]
    return JSONResponse({"detail": f"the body can't be read ({cause}); send JSON in UTF-8"}, 400)


def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        # Without the input, which may be large, or not fit for JSON.
        faults = [{key: f[key] for key in ("type", "loc", "msg")} for f in error.errors()]
        for fault in faults:
            fault["loc"] = [part for part in fault["loc"] if part not in _KINDS]
        if isinstance(error.body, bytes):  # it was not read as JSON
            faults[0]["msg"] = 'send JSON, with the header "Content-Type: application/json"'
        text = json.dumps({"detail": faults[:_FAULTS_SHOWN]})
        return Response(text, 422, media_type="application/json")
    status = _STATUSES.get(type(error), 503)
    return JSONResponse(
        {"detail": str(error)}, status, {"Retry-After": "1"} if status == 429 else {}
    )
