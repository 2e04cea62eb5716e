"""The roles of console logins, and the role that each route requires."""

from enum import Enum

from fvedge.runtime.errors import FvedgeError


class PermissionDeniedError(FvedgeError):
    """The login's role does not allow the request."""


class Role(str, Enum):
    """The role of a login. Each role has the permissions of the roles before it."""

    VIEWER = "viewer"
    ENROLLER = "enroller"
    ADMINISTRATOR = "administrator"

    def has_permissions_of(self, other: "Role") -> bool:
        """Return whether this role is `other` or a more privileged one."""
        return list(Role).index(self) >= list(Role).index(other)

    def check_permission(self, required_role: "Role", action: str) -> None:
        """Raise `PermissionDeniedError`, with `action` as its subject, unless this role includes `required_role`."""
        if not self.has_permissions_of(required_role):
            raise PermissionDeniedError(
                f"{action} requires the role {required_role.value}, but this login has the role {self.value}; "
                "ask an administrator."
            )


_ROUTES_BY_ROLE = {
    Role.VIEWER: {
        "GET /api/session",
        "DELETE /api/session",
        "PUT /api/password",
        "GET /api/live",
        "GET /api/enrolment",
        "GET /api/people",
        "GET /api/person",
        "GET /api/events",
        "GET /api/events.csv",
    },
    Role.ENROLLER: {
        "POST /api/enrolment",
        "POST /api/enrolment/images",
        "POST /api/enrolment/confirmation",
        "DELETE /api/enrolment",
        "POST /api/fingers",
        "POST /api/people",
        "PATCH /api/person",
        "POST /api/demo/present",
    },
}


def get_required_role(method: str, path: str) -> Role:
    """Return the least privileged role that may call a route. An unlisted route requires `Role.ADMINISTRATOR`."""
    return next((role for role, routes in _ROUTES_BY_ROLE.items() if f"{method} {path}" in routes), Role.ADMINISTRATOR)
