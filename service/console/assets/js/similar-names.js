// The question that precedes a new name which resembles an enrolled one.
import { requestJson } from "./api.js";
import { requestChoice } from "./dom.js";
import { describePerson, isolateText } from "./formatting.js";

const MAX_LISTED_PEOPLE = 5;

/** Return the enrolled people whose names equal or resemble `name`, except for the person with `excludedId`. */
export async function findSimilarPeople(name, excludedId) {
  const { people } = await requestJson("GET", "people", { query: { similar_to: name, limit: MAX_LISTED_PEOPLE } });
  return people.filter((person) => person.id !== excludedId);
}

/** List `people` in a dialog with `choices`, and resolve as `requestChoice` does. */
export function askAboutSimilarPeople(people, question, choices) {
  const lines = people.map((person) => [isolateText(person.name), describePerson(person)].filter(Boolean).join(": "));
  return requestChoice(
    `${isolateText(people[0].name)} is already enrolled`,
    [...lines, "", question].join("\n"),
    choices,
  );
}
