// Numbers as people read them.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const count = (value) => compact.format(value);

export const percent = (share) => `${Number((share * 100).toPrecision(2))}%`;

export const duration = (seconds) =>
  seconds < 0.9995 ? `${count(seconds * 1000)} ms` : `${count(seconds)} s`;
