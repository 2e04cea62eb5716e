"""The HTTP API, with one module per resource.

Paths, tags and `operation_id` values are published and must not change. A request handler's docstring is its
description in the OpenAPI spec, and its parameters are documented there through their annotations.
"""

from fvedge.service.console.routes import access, demo, enrollment, events, health, live, metrics, people, session

PUBLIC_ROUTERS = (session.public_router, health.router, metrics.router)
PROTECTED_ROUTERS = (session.router, live.router, enrollment.router, people.router, access.router, events.router)
DEMO_ROUTER = demo.router
