"""Who may enter where and when: access groups, schedules, and the import of staff lists."""

from fvedge.runtime.access.door_policy import DoorPolicy
from fvedge.runtime.access.groups import AccessGroup, AccessGroups
from fvedge.runtime.access.schedule import TimeRange
from fvedge.runtime.access.staff_cells import DateOrder
from fvedge.runtime.access.staff_import import PersonChange, StaffImportReport, import_staff_list
from fvedge.runtime.access.staff_list import MAX_STAFF_LIST_BYTES, StaffList, parse_staff_list

__all__ = [
    "MAX_STAFF_LIST_BYTES",
    "AccessGroup",
    "AccessGroups",
    "DateOrder",
    "DoorPolicy",
    "PersonChange",
    "StaffImportReport",
    "StaffList",
    "TimeRange",
    "import_staff_list",
    "parse_staff_list",
]
