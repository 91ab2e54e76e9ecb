// The index of the selected building, or null. The map, the list and the details panel share it.
export const selection = Object.assign(new EventTarget(), {
  building: null,
  set(index) {
    this.building = index;
    this.dispatchEvent(new Event("change"));
  },
});
