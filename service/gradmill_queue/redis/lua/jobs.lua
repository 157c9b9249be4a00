-- A job's life: a hash for its state, and an entry in its lane's stream until it ends.

local GROUP = 'workers'
local LANES = {'short', 'long'}
-- How long a reply waits for an API process that has stopped reading.
local REPLY_TTL = 60000

local function stream_of(lane)
  return prefix .. 'jobs:' .. lane
end

local function create_stream(lane)
  if call('EXISTS', stream_of(lane)) == 0 then
    call('XGROUP', 'CREATE', stream_of(lane), GROUP, '0', 'MKSTREAM')
  end
end

local function remove_entry(lane, entry)
  call('XACK', stream_of(lane), GROUP, entry)
  call('XDEL', stream_of(lane), entry)
end

-- Who holds an entry, as {entry, worker, idle time, deliveries}, or nil while it is queued.
local function lease_of(lane, entry)
  return call('XPENDING', stream_of(lane), GROUP, entry, entry, 1)[1]
end

local function is_running(lane, entry)
  local lease = lease_of(lane, entry)
  return lease ~= nil and lease[3] < config.lease
end

local function live_workers()
  return call('ZCOUNT', prefix .. 'workers', now, '+inf')
end

local function notify(api, id, ending, body, blob)
  local replies = prefix .. 'replies:' .. api
  call('XADD', replies, '*', 'id', id, 'ending', ending, 'body', body, 'blob', blob)
  call('PEXPIRE', replies, REPLY_TTL)
  each_chunk(blob, 'PEXPIRE', REPLY_TTL)
end

-- End a job, unless it has ended. An outcome goes to the waiting request, or into `results`.
local function close(id, ending, body, blob, size)
  local record = 'job:' .. id
  local key = prefix .. record
  local lane, entry, line, payload, api, owner, idempotency, ended = unpack(call(
    'HMGET', key, 'lane', 'entry', 'line', 'blob', 'api', 'owner', 'idempotency', 'ending'))
  if not lane or ended then return false end
  body, blob = body or '', blob or ''
  remove_entry(lane, entry)
  refund('queue', line)
  each_chunk(payload, 'UNLINK')
  if api ~= '' then
    call('DEL', key)
    if ending ~= 'cancelled' then notify(api, id, ending, body, blob) end
    return true
  end
  local expires = now + config.result_ttl
  call('HSET', key, 'ending', ending, 'body', body, 'blob', blob)
  charge('results', record, owner, size or 0, expires)
  expire_at(record, blob, expires)
  if idempotency then call('PEXPIREAT', idempotency, expires) end
  for _, watcher in ipairs(call('SMEMBERS', prefix .. 'watchers:' .. id)) do
    notify(watcher, id, ending, '', '')
  end
  call('DEL', prefix .. 'watchers:' .. id)
  return true
end

local function sweep()
  for _, line in ipairs(due('queue')) do
    close(string.match(line, '^job:(%S+)'), 'overdue')
    refund('queue', line)
  end
  for _, store in ipairs({'asks', 'results', 'repeats'}) do
    for _, line in ipairs(due(store)) do refund(store, line) end
  end
end

local function shortage_after_sweep(store, owner, shared, size)
  if not shortage(store, owner, shared, size) then return nil end
  sweep()
  return shortage(store, owner, shared, size)
end

-- With neither body nor blob this only checks, so that a refused payload is never uploaded.
function ops.submit(id, owner, shared, size, deadline, lane, destination, api, token, digest,
                    body, blob)
  local idempotency = token ~= '' and prefix .. 'idempotency:' .. token
  if idempotency then
    local earlier = call('HMGET', idempotency, 'id', 'digest')
    if earlier[1] then return {earlier[2] == digest and 'repeat' or 'conflict', earlier[1]} end
  end
  if api ~= '' and live_workers() == 0 then return {'no_worker', ''} end
  local lacking = shortage_after_sweep('queue', owner, shared, tonumber(size))
  if lacking then return {lacking, 'queue'} end
  lacking = destination ~= '' and shortage_after_sweep(destination, owner, shared, 1)
  if lacking then return {lacking, destination} end
  if body == '' and blob == '' then return {'accepted', id} end

  require_whole(blob)
  create_stream(lane)
  local entry = call('XADD', stream_of(lane), '*', 'id', id, 'body', body, 'blob', blob)
  local record, overdue = 'job:' .. id, now + deadline
  call('HSET', prefix .. record, 'owner', owner, 'lane', lane, 'entry', entry, 'api', api,
    'blob', blob, 'overdue', overdue)
  charge('queue', record, owner, size, overdue)
  expire_at(record, blob, overdue + config.result_ttl)
  if api ~= '' then call('SET', prefix .. 'api:' .. api, '', 'PX', config.lease) end
  if idempotency then
    call('HSET', prefix .. record, 'idempotency', idempotency)
    call('HSET', idempotency, 'id', id, 'digest', digest)
    call('PEXPIREAT', idempotency, overdue + config.result_ttl)
  end
  return {'accepted', id}
end

local function is_visible(id, owner)
  local found = call('HMGET', prefix .. 'job:' .. id, 'owner', 'api')
  return found[1] == owner and found[2] == ''
end

function ops.look(id, owner, watcher)
  if not is_visible(id, owner) then return nil end
  local key = prefix .. 'job:' .. id
  if tonumber(call('HGET', key, 'overdue')) <= now then close(id, 'overdue') end
  local state, progress, body, blob, lane, entry = unpack(call(
    'HMGET', key, 'ending', 'progress', 'body', 'blob', 'lane', 'entry'))
  if state then return {state, progress or '0', body, blob} end
  if watcher ~= '' then
    call('SADD', prefix .. 'watchers:' .. id, watcher)
    call('PEXPIRE', prefix .. 'watchers:' .. id, REPLY_TTL)
  end
  return {is_running(lane, entry) and 'running' or 'queued', progress or '0', '', ''}
end

function ops.cancel(id, owner)
  if is_visible(id, owner) then close(id, 'cancelled') end
end

function ops.mark_read(id)
  local record = 'job:' .. id
  local store, line = unpack(call('HMGET', prefix .. record, 'store', 'line'))
  if store ~= 'results' then return end
  local _, owner, size = parse_line(line)
  refund(store, line)
  keep_for_repeats(record, owner, size, now + call('PTTL', prefix .. record))
end

-- An API process reports that it lives, which requests it gave up, and which still wait.
function ops.attend(api, give_up, abandoned, waiting)
  -- First a write that needs no memory: once a script has written, a full Redis lets it finish.
  call('DEL', prefix .. 'api:' .. api)
  call('SET', prefix .. 'api:' .. api, '', 'PX', config.lease)
  for id in string.gmatch(abandoned, '%S+') do close(id, 'cancelled') end
  local workers = live_workers()
  for id in string.gmatch(waiting, '%S+') do
    local lane, entry = unpack(call('HMGET', prefix .. 'job:' .. id, 'lane', 'entry'))
    if not lane then
      -- This lands behind the real reply, if there is one.
      notify(api, id, 'vanished', '', '')
    elseif give_up == '1' and workers == 0 and not is_running(lane, entry) then
      close(id, 'no_worker')
    end
  end
  sweep()
  return workers
end

function ops.stats()
  -- A write that changes nothing, so that a Redis which refuses writes does not look ready.
  call('DEL', prefix .. 'nothing')
  sweep()
  local queued, running, oldest = 0, 0, now
  for _, lane in ipairs(LANES) do
    local stream = stream_of(lane)
    local length = call('XLEN', stream)
    if length > 0 then
      local pending = call('XPENDING', stream, GROUP)
      queued, running = queued + length - pending[1], running + pending[1]
      -- Ended jobs are deleted, so all that follows the last leased entry is queued.
      local first = call('XRANGE', stream, '(' .. (pending[3] or '0'), '+', 'COUNT', 1)[1]
      if first then oldest = math.min(oldest, tonumber(string.match(first[1], '%d+'))) end
    end
  end
  local stores = {}
  for store in pairs(config.bounds) do
    table.insert(stores, {store, usage(store, '')})
  end
  return {live_workers(), queued, running, now - oldest, stores}
end
