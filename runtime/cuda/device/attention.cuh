// Attention for one query in each block, in one pass over the keys and values.
//
// The threads along x are a team, which shares a key, with kLanes features for each. Each team
// keeps a running softmax of its own keys, and the teams are combined at the end. A key that is
// masked with -infinity is not read, so a static cache costs only what it holds.

template <class T>
struct Tensor {
  DEVICE T* at(i64 batch, i64 head, i64 position, i64 last) const {
    return start + batch * strides[0] + head * strides[1] + position * strides[2] +
           last * strides[3];
  }

  T* start;
  i64 strides[4];
};

struct Args {
  Tensor<const Element> query, key, value;
  Tensor<const Mask> mask;
  Tensor<Element> output;
  i64 heads, queries, keys, heads_per_key;
};

DEVICE Vector<Element, kLanes> load_features(const Element* first, i64 stride) {
  if (kIsAligned) return load_constant<kLanes>(first);
  Vector<Element, kLanes> vector;
  UNROLL for (int i = 0; i < kLanes; ++i) vector.lanes[i] = first[i * stride];
  return vector;
}

// What to subtract before exp(). Where every key is masked, it makes all weights 0 and not NaN.
DEVICE float shift_for(float peak) { return peak == -infinity() ? 0 : peak; }

DEVICE void run(const Args& a, unsigned block) {
  const unsigned position = block % unsigned(a.queries), row = block / unsigned(a.queries);
  const unsigned head = row % unsigned(a.heads), batch = row / unsigned(a.heads);
  const unsigned key_head = head / unsigned(a.heads_per_key);
  // A team is a power of two. Its spare threads read the first features, and add nothing.
  const bool is_spare = threadIdx.x * kLanes >= kFeatures;
  const unsigned feature = is_spare ? 0 : threadIdx.x * kLanes;
  const auto query = load_features(a.query.at(batch, head, position, feature), a.query.strides[3]);
  const Element* keys = a.key.at(batch, key_head, 0, feature);
  const Element* values = a.value.at(batch, key_head, 0, feature);
  const Mask* mask = a.mask.at(batch, head, position, 0);
  const unsigned end = kIsCausal && position < a.keys ? position + 1 : a.keys;

  const auto bias_of = [&](unsigned index) -> float {
    if (index >= end) return -infinity();
    return kIsMasked ? float(read_only(mask + index * a.mask.strides[3])) : 0;
  };
  float next_biases[kKeysPerTurn];
  UNROLL for (int i = 0; i < kKeysPerTurn; ++i) {
    next_biases[i] = bias_of(i * blockDim.y + threadIdx.y);
  }

  float peak = -infinity(), total = 0;
  auto weighted = repeated<kLanes>(0.0f);
  for (unsigned first = 0; first < end; first += kKeysPerTurn * blockDim.y) {
    float scores[kKeysPerTurn];
    Vector<Element, kLanes> key[kKeysPerTurn] = {}, value[kKeysPerTurn] = {};
    UNROLL for (int i = 0; i < kKeysPerTurn; ++i) {
      const unsigned index = first + i * blockDim.y + threadIdx.y;
      scores[i] = next_biases[i];
      next_biases[i] = bias_of(index + kKeysPerTurn * blockDim.y);
      if (scores[i] == -infinity()) continue;
      key[i] = load_features(keys + index * a.key.strides[2], a.key.strides[3]);
      value[i] = load_features(values + index * a.value.strides[2], a.value.strides[3]);
    }
    const float old_peak = peak;
    UNROLL for (int i = 0; i < kKeysPerTurn; ++i) {
      float product = 0;
      UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        product = fmaf(query.lanes[lane], key[i].lanes[lane], product);
      }
      product = combine_in_warp<ReduceSum>(is_spare ? 0 : product, kTeam);
      if (scores[i] != -infinity()) scores[i] += product * scale();
      peak = ReduceMax::combine(peak, scores[i]);
    }
    const float factor = expf(old_peak - shift_for(peak));
    total *= factor;
    UNROLL for (float& sum : weighted.lanes) sum *= factor;
    UNROLL for (int i = 0; i < kKeysPerTurn; ++i) {
      const float weight = expf(scores[i] - shift_for(peak));
      total += weight;
      UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        weighted.lanes[lane] = fmaf(weight, value[i].lanes[lane], weighted.lanes[lane]);
      }
    }
  }

  const float factor = expf(peak - shift_for(combine_along_y<ReduceMax>(peak)));
  total = combine_along_y<ReduceSum>(total * factor);
  UNROLL for (float& sum : weighted.lanes) sum *= factor;
  weighted = combine_along_y<Lanewise<ReduceSum>>(weighted);
  if (threadIdx.y != 0 || is_spare) return;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) {
    *a.output.at(batch, head, position, feature + lane) =
        Element(total == 0 ? 0 : weighted.lanes[lane] / total);
  }
}
