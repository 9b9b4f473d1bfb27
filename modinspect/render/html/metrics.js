// What the chart can be sized by. A metric gives any node's `amount`, with all that it holds, and
// `types`: what the nodes of each class take themselves, which adds up to the `whole`. Of the
// nodes of a fold only the `distinct` count: a module has its parameters once, however often it runs.

function metricsOf(explorer) {
  const metrics = [parameterMetric(explorer), ...explorer.data.measures.map((m) => callMetric(explorer, m))];
  for (const metric of metrics) {
    metric.whole = sum(metric.forest.top.children, (node) => metric.amount(node) ?? 0);
    const typed = metric.forest.nodes.filter((node) => node.item.type);
    metric.types = [...groupBy(typed, (node) => [node.item.type])]
      .map(([type, nodes]) => ({ type, amount: sum(nodes, metric.own) }))
      .filter(({ amount }) => amount > 0)
      .sort((a, b) => b.amount - a.amount);
  }
  return metrics.filter((metric) => metric.whole);
}

function parameterMetric(explorer) {
  const { subtrees, held, modules } = explorer;
  // A shared tensor is the own share of its first owner only.
  const counts = ({ name, tensor }) => name === tensor.name && !["buffer", "constant"].includes(tensor.kind);
  return {
    title: "Parameters",
    forest: modules,
    spell: rough,
    amount: (node) => subtrees.get(node.item.fqn)?.unique,
    distinct: (nodes) => [...groupBy(nodes, (node) => [node.item.fqn]).values()].map(([first]) => first),
    own: (node) => sum((held.get(node.item.fqn) ?? []).filter(counts), ({ tensor }) => tensor.numel ?? 0),
  };
}

function callMetric({ forward, modules }, { name, unit, total, own }) {
  // A module takes what its own calls and those of the modules inside it take, called or not.
  const byModule = new Map();
  const add = (node, amount) => byModule.set(node, (byModule.get(node) ?? 0) + amount);
  for (const call of forward.nodes) add(modules.nearest(call.item.fqn)[0], own[call.id]);
  for (const node of modules.nodes.toReversed()) add(node.parent, byModule.get(node) ?? 0);
  return {
    title: name,
    forest: forward,
    spell: SPELL[unit],
    amount: (node) => (isCall(node.item) ? total[node.id] : byModule.get(node)),
    distinct: (nodes) => nodes,
    own: (node) => own[node.id],
  };
}
