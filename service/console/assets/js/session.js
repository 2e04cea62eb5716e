// The signed-in login's permissions, and the door's clock.

const ROLES = ["viewer", "enroller", "administrator"]; // by increasing privilege

/** The body of GET /api/session, which the refresh loop keeps current. */
export const session = {};

export const hasRole = (role) => ROLES.indexOf(session.role) >= ROLES.indexOf(role);

/** Store a session, and hide each element whose `data-role` it lacks. The server enforces the roles. */
export function updateSession(currentSession) {
  Object.assign(session, currentSession);
  document.body.dataset.loginRole = session.role;
}

/** Return the door's current date plus `dayOffset` days, as YYYY-MM-DD. */
export function getDoorDate(dayOffset = 0) {
  const date = new Date(session.local_time.slice(0, 10));
  date.setUTCDate(date.getUTCDate() + dayOffset);
  return date.toISOString().slice(0, 10);
}
