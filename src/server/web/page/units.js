// Numbers as people read them.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const count = (value) => compact.format(value);

export const percent = (share) => `${count(share * 100)}%`;

export const duration = (seconds) =>
  seconds < 0.9995 ? `${count(seconds * 1000)} ms` : `${count(seconds)} s`;
