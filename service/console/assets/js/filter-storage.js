// Keeps a page's filters across a reload. They can contain names, so they are in sessionStorage and not in the URL.

export const saveFilters = (form) => sessionStorage.setItem(form.id, JSON.stringify([...new FormData(form)]));

export function restoreFilters(form) {
  for (const [name, value] of JSON.parse(sessionStorage.getItem(form.id)) ?? []) {
    if (form.elements[name]) form.elements[name].value = value;
  }
}
