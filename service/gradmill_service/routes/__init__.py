"""The API's routes. A handler's docstring is its text in the OpenAPI document."""

from gradmill_service.routes import gradients, jobs, runs, status, studies

OPERATIONS = (*gradients.routes, *jobs.routes, *studies.routes, *runs.routes, *status.routes)
