// Paths of frame indices in sorted order, so that a box of a flame graph is a contiguous range of them.

class PathSet {
  // `sourceIndices` has each path's index into a metric's values.
  constructor(frames, lengths, sourceIndices = Uint32Array.from(lengths, (_, index) => index)) {
    Object.assign(this, { frames, lengths, sourceIndices, starts: computePrefixSums(lengths) });
  }

  getPath(index) {
    return this.frames.subarray(this.starts[index], this.starts[index + 1]);
  }

  // Returns the paths from their innermost function, whose index in a path `findLeaf` returns.
  invert(findLeaf) {
    const paths = Array.from(this.lengths, (_, index) => {
      const path = this.getPath(index);
      return path.slice(0, findLeaf(path, index) + 1).reverse();
    });
    const order = Uint32Array.from(paths, (_, index) => index).sort((first, second) => {
      const a = paths[first], b = paths[second];
      for (let depth = 0; depth < a.length && depth < b.length; depth++) if (a[depth] !== b[depth]) return a[depth] - b[depth];
      return a.length - b.length;
    });
    const inverted = new PathSet(new Uint32Array(this.frames.length), order.map(index => paths[index].length), order);
    order.forEach((source, index) => inverted.frames.set(paths[source], inverted.starts[index]));
    return inverted;
  }
}

function computePrefixSums(values) {
  const sums = new Float64Array(values.length + 1);
  values.forEach((value, index) => { sums[index + 1] = sums[index] + value; });
  return sums;
}

async function decodeArray(ArrayType, text) {
  const binaryString = atob(text), bytes = new Uint8Array(binaryString.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = binaryString.charCodeAt(index);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new ArrayType(await new Response(stream).arrayBuffer());
}
