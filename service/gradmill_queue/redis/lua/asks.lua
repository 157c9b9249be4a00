-- An ask is a hash that holds first its rows and memo, and after the tell, the reply.

function ops.store_ask(id, owner, shared, shape, size, body, blob)
  require_whole(blob)
  local record = 'ask:' .. id
  -- A redelivered job stores its ask again.
  if call('HEXISTS', prefix .. record, 'told') == 1 then
    each_chunk(blob, 'UNLINK')
    return {'accepted', now + call('PTTL', prefix .. record)}
  end
  erase(record)
  local lacking = shortage_after_sweep('asks', owner, shared, tonumber(size))
  if lacking then
    each_chunk(blob, 'UNLINK')
    return {lacking, 0}
  end
  local expires = now + config.ask_ttl
  call('HSET', prefix .. record, 'owner', owner, 'shape', shape, 'body', body, 'blob', blob)
  charge('asks', record, owner, size, expires)
  expire_at(record, blob, expires)
  return {'accepted', expires}
end

function ops.ask_shape(id, owner)
  local found = call('HMGET', prefix .. 'ask:' .. id, 'owner', 'shape')
  return found[1] == owner and found[2]
end

function ops.load_ask(id, owner)
  local found = call('HMGET', prefix .. 'ask:' .. id, 'owner', 'told', 'body', 'blob')
  return found[1] == owner and {found[2] and 1 or 0, found[3], found[4]}
end

-- Returns 1 if this answer is the first.
function ops.settle_ask(id, owner, size, body, blob)
  require_whole(blob)
  local record = 'ask:' .. id
  local key = prefix .. record
  local found = call('HMGET', key, 'owner', 'told', 'line', 'blob')
  if found[1] ~= owner or found[2] then
    each_chunk(blob, 'UNLINK')
    return 0
  end
  local expires = now + call('PTTL', key)
  refund('asks', found[3])
  each_chunk(found[4], 'UNLINK')
  call('HSET', key, 'told', 1, 'body', body, 'blob', blob)
  keep_for_repeats(record, owner, tonumber(size), expires)
  expire_at(record, blob, expires)
  return 1
end

return ops[ARGV[1]](unpack(ARGV, 2))
